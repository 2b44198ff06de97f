self-hosted-runner:
  labels: [hopper]
