# Everything that building, testing and the demo need. `./dev` creates it.
name: pumice
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Build
  - gxx 13.*
  - sysroot_linux-64 2.28.*  # the glibc of releases; later ones mark programs as needing x86-64-v2
  - cmake >=3.25
  - ninja
  - pkg-config
  - cli11
  - eigen
  - flatbuffers
  - fmt
  - glslang >=16
  - libjpeg-turbo
  - libpng
  - libvulkan-headers >=1.4
  - libzip
  - nlohmann_json
  - tomlplusplus
  - tracy-profiler-client
  - zlib
  # Python package
  - python 3.12.*
  - auditwheel
  - nanobind
  - numpy
  - patchelf
  - pip
  - scikit-build-core
  # A software GPU and the layers that check our use of it
  - libvulkan-loader
  - mesa-lavapipe >=26
  - vulkan-validation-layers
  # Tests, examples and linters
  - actionlint
  - clang-22  # for the headers that clang-tidy reads
  - clang-format 22.*
  - clang-tools 22.*
  - compiler-rt22  # libFuzzer
  - gtest
  - mypy
  - pytest
  - pytest-xdist
  - pytorch-cpu >=2.9
  - ruff
  - scikit-image
  - scikit-learn
  - timm
  - torchvision * cpu*
  - transformers
  - pip:
      - av
      - coremltools==9.*
      - diffusers
      - gguf
      - llguidance
      - openai
      - pydantic
      - python-multipart
      - sentence-transformers
      - starlette
      - torchao
      - uvicorn
