resources:
  - envoyfilter.yaml
