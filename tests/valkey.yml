# For `make test-valkey`, which installs it into .tools/valkey/.
name: weir-valkey
channels:
  - conda-forge
  - nodefaults
dependencies:
  - valkey-server=9.1.0
