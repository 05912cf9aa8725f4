// The runs that led to `run`, oldest first, and then itself.
export function lineage(runs, run) {
  const chain = [];
  for (let one = run; one && !chain.includes(one); one = runs.find((other) => other.id === one.continues))
    chain.unshift(one);
  return chain;
}

export const newest = (runs) => runs.reduce((a, b) => (b.updated > a.updated ? b : a), runs[0]);
export const runName = (run) => (run.id === "." ? `this folder (${run.kind})` : run.id);
