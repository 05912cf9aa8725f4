"""The nine Linux tools that mirau knows. Each runs inside the episode's sandbox, under its limits."""

from shlex import quote
from typing import Annotated, Literal

from pydantic import Field

from ..environment import Session
from ..errors import ToolError
from ..tool import ToolLike

REPORTS = {
    "memory": "grep -E '^Mem(Total|Available)' /proc/meminfo",
    "cpu": 'echo "Cores: $(nproc)"; echo "Load: $(cut -d" " -f1-3 /proc/loadavg)"',
    "disk": 'echo "Working folder: $(du -sk . | cut -f1) kB"',
    "network": "echo 'Network: none'",
}


def linux_tools(session: Session) -> list[ToolLike]:
    sandbox = session.sandbox
    if not sandbox.supports_shell:
        raise sandbox.no_shell()

    async def shell(command: str, stdin: str = "") -> str:
        return (await sandbox.run_command(command, stdin)).text()

    async def execute_command(command: str) -> str:
        """Run a command in a new bash shell, starting in the working folder.

        Args:
            command: What to run.
        """
        return await shell(command)

    async def read_file(file_path: str, lines: Annotated[int, Field(ge=0)] | None = None) -> str:
        """Show a text file.

        Args:
            file_path: Where the file is.
            lines: Show only this many, from the top.
        """
        return await shell(f"cat {_path(file_path)}" if lines is None else f"head -n {lines} {_path(file_path)}")

    async def write_file(file_path: str, content: str, mode: Literal["w", "a"] = "w") -> bool:
        """Save text in a file, making its folder if need be.

        Args:
            file_path: Where the file goes.
            content: The text, saved exactly as given.
            mode: w replaces the file, and a adds to its end.
        """
        path = _path(file_path)
        await shell(f'mkdir -p "$(dirname {path})" && cat {">>" if mode == "a" else ">"} {path}', content)
        return True

    async def check_process(process_name: str = "") -> list[dict[str, int | str]]:
        """List running processes.

        Args:
            process_name: Keep only those whose command line contains this.
        """
        running = await sandbox.list_processes()
        return [{"pid": pid, "command": line} for pid, line in running.items() if process_name in line]

    async def get_system_info(info_type: Literal["memory", "cpu", "disk", "network", "all"] = "all") -> str:
        """Describe the machine.

        Args:
            info_type: The part to describe.
        """
        return await shell("; ".join(["uname -sm", *REPORTS.values()]) if info_type == "all" else REPORTS[info_type])

    async def search_files(directory: str, pattern: str = "*", recursive: bool = True) -> list[str]:
        """Find files by name.

        Args:
            directory: The folder to look in.
            pattern: A name, in which * and ? are wildcards.
            recursive: Look in subfolders too.
        """
        find = f"find -H {_path(directory)} {'' if recursive else '-maxdepth 1'} ! -type d -name {quote(pattern)}"
        found = await shell(f"set -o pipefail; {find} | sort")
        return [line.removeprefix("./") for line in found.split("\n") if line]

    async def get_environment_vars(var_name: str = "") -> str:
        """Show environment variables.

        Args:
            var_name: Show only this one.
        """
        return await shell(f"printenv -- {quote(var_name)} || echo '(not set)'" if var_name else "printenv | sort")

    async def check_permissions(path: str) -> str:
        """Show the mode, kind and size of a file or folder.

        Args:
            path: Where it is.
        """
        return await shell(f"stat -c '%A (%a), %F, %s bytes' {_path(path)}")

    async def monitor_system(duration: Annotated[int, Field(ge=0)] = 1, metrics: str = "cpu,memory") -> str:
        """Take readings before and after a wait.

        Args:
            duration: Seconds to wait.
            metrics: Any of cpu, memory, disk and network, with commas between.
        """
        names = [name.strip() for name in metrics.split(",")]
        if unknown := [name for name in names if name not in REPORTS]:
            raise ToolError(f"There is no metric '{unknown[0]}'. Choose from: {', '.join(REPORTS)}.")
        if duration >= sandbox.settings.timeout_seconds:
            raise ToolError(f"The duration must be under {sandbox.settings.timeout_seconds:g} s.")
        readings = "; ".join(REPORTS[name] for name in names)
        return await shell(f"echo Before:; {readings}; sleep {duration}; echo 'After {duration} s:'; {readings}")

    return [
        execute_command,
        read_file,
        write_file,
        check_process,
        get_system_info,
        search_files,
        get_environment_vars,
        check_permissions,
        monitor_system,
    ]


def _path(path: str) -> str:
    """One shell word that no program takes for an option. `~` is the working folder."""
    if path == "~" or path.startswith("~/"):
        path = f".{path[1:]}"
    return quote(path if path.startswith(("/", "./")) or path == "." else f"./{path}")
