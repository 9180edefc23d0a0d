# What each service class needs of a shared GPU. Decide before you measure: these figures are only examples.
classes:
  # Notebooks and tests: one user's mistake must not end another's work. Speed hardly matters.
  development:
    computeModes: [time-slicing]
    exhaustion:
      maxOverhead: 1Gi

  # Jobs that queue for a GPU, and may burst into idle memory.
  batch:
    exhaustion:
      reclaim: true
    contention:
      maxLoadSlowdown: 1.5
      maxSlowdown: 2.3

  # Inference that a caller waits for.
  latency-sensitive:
    computeModes: [sm-sharing]
    exhaustion:
      paths: [plain, pooled, virtual]
    contention:
      maxP99Ms: 50
      maxErrorPercent: 0
      maxCappedShare: 0.3
      drain: true
    latency:
      steady:
        maxP50Ms: 5
        maxP99Ratio: 3
        minPerSecond: 90
        maxStartSeconds: 30
      bursty:
        maxP99Ms: 200
        maxErrorPercent: 0.1
