# Images, the archive, and the checks that need Docker or Kubernetes.
