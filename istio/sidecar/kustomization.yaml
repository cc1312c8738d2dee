resources:
  - envoyfilter.yaml
  - health-check.yaml
  - destinationrule.yaml
