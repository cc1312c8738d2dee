# `weir serve`. It needs the Secrets `weir-stores` and `weir-tokens`, which are not kept here.
namespace: weir-system
resources:
  - namespace.yaml
  - deployment.yaml
  - service.yaml
  - policies.yaml
labels:
  - pairs:
      app.kubernetes.io/name: weir
images:
  - name: weir
    newName: registry.example.com/weir
    newTag: 0.2.0
