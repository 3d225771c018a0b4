name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    # As root in Debian, so that `.ci/run` can install bubblewrap and Chromium. The sandbox and the Ray tests make namespaces.
    container:
      image: python:3.12-bookworm
      options: --privileged --shm-size 4g
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run
