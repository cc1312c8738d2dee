# What `make test-kubernetes` runs. It installs them into .tools/kubernetes.
name: weir-kubernetes
channels:
  - conda-forge
  - nodefaults
dependencies:
  - kubernetes-server=1.34.3
  - kubernetes-client=1.34
  - etcd=3.4.16
