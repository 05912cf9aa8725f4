"""Start-up, latency and throughput of `tooltune serve`, for clients that share a long system prompt.

python bench/serve.py [--clients 1 16 64] [--tokens 64] [SOURCE [--key value ...]]
"""

import argparse
import asyncio
import statistics
import subprocess
import sys
import time

from openai import AsyncOpenAI

SYSTEM = " ".join(f"Rule {number}: keep shelf {number * 7} tidy." for number in range(80))


async def ask(client: AsyncOpenAI, question: str, tokens: int) -> tuple[float, int]:
    """Seconds to the first text, and the tokens sampled."""
    started, waits, count = time.perf_counter(), [], 0
    async for chunk in await client.chat.completions.create(
        model="any",
        messages=[{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}],
        max_completion_tokens=tokens,
        seed=0,
        stream=True,
        stream_options={"include_usage": True},
    ):
        if chunk.usage:
            count = chunk.usage.completion_tokens
        elif not chunk.choices[0].delta.role:
            waits.append(time.perf_counter() - started)
    return waits[0], count


async def measure(url: str, crowds: list[int], tokens: int) -> None:
    async with AsyncOpenAI(base_url=url, api_key="none") as client:
        wait, _ = await ask(client, "Hello.", 1)
        print(f"first request, nothing cached: {wait:.2f} s")
        for crowd in crowds:
            started = time.perf_counter()
            questions = [f"Tell a long story about {crowd} cats and {number} dogs." for number in range(crowd)]
            waits, counts = zip(*await asyncio.gather(*(ask(client, one, tokens) for one in questions)), strict=True)
            rate = sum(counts) / (time.perf_counter() - started)
            print(f"{crowd} clients: {rate:.0f} tokens/s, median first text after {statistics.median(waits):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 16, 64])
    parser.add_argument("--tokens", type=int, default=64)
    options, served = parser.parse_known_args()
    served = served or ["HuggingFaceTB/SmolLM2-135M-Instruct", "--dialect", "mirau"]
    started = time.perf_counter()
    command = [sys.executable, "-m", "tooltune.cli", "serve", *served, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr or ():
                print(line, end="", file=sys.stderr)
                if line.startswith("Serving"):
                    print(f"start-up: {time.perf_counter() - started:.1f} s")
                    asyncio.run(measure(line.split()[-1], options.clients, options.tokens))
                    return
            sys.exit("The server did not start.")
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
