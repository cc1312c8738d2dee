name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with: { init-shell: none }
      - run: sudo apt-get update && sudo apt-get install -y --no-install-recommends prometheus valgrind
      - run: .ci/run

  release:
    if: github.ref_type == 'tag'
    needs: test
    # The oldest runner, since the archive needs a glibc as new as the one that built it.
    runs-on: ubuntu-22.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with: { init-shell: none }
      - name: The tag is the version
        run: grep -Fx "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - run: make test-archive
      - run: make image REGISTRY=release
      - name: Save the images
        run: |
          for image in weir weir-module; do
            docker save "release/$image:${GITHUB_REF_NAME#v}" | gzip >"dist/$image-image.tar.gz"
          done
      - uses: actions/upload-artifact@v4
        with:
          name: weir-${{ github.ref_name }}
          path: dist/*.tar.gz*
