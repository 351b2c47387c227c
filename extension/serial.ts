/** Wraps a job so that it never overlaps itself. Calls made during a run share one more run. */
export function serial(job: () => Promise<void>): () => Promise<void> {
  let latest = Promise.resolve();
  let isQueued = false;
  const run = () => {
    isQueued = false;
    return job();
  };
  return () => {
    if (!isQueued) {
      isQueued = true;
      latest = latest.then(run, run);
    }
    return latest;
  };
}
