resources:
  - envoyfilter.yaml
  - health-check.yaml
