apiVersion: v1
kind: Namespace
metadata:
  name: weir-system
  labels:
    istio-injection: enabled
