# Gives a proxy its token, from the Secret `weir-token` in the pods' own namespace:
#   kubectl -n shop patch deployment shop --patch-file istio/token.patch.yaml
# Injection merges this container into the sidecar. For a gateway, leave `image` out.
spec:
  template:
    spec:
      containers:
        - name: istio-proxy
          image: auto
          env:
            - name: WEIR_TOKEN
              valueFrom:
                secretKeyRef: { name: weir-token, key: token }
