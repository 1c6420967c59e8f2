# What the scripts that build for another system share. Each sets `platform`, then sources this.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
cross=$root/platforms/cross
host=$root/.dev/conda      # CMake, the libraries that are only headers, lavapipe and PyTorch
own=$root/.dev/$platform   # what is installed for this platform
build=$root/build/$platform
jobs=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}

[[ :$PATH: == *:$host/bin:* ]] || PUMICE_PACKAGES=conda exec "$root/dev" exec "$0" "$@"
mkdir -p "$own"

say() { echo "$platform: $*" >&2; }

# Runs a step with its output kept aside, and shows that only if the step fails.
quietly() {
  "$@" >"$own/step.log" 2>&1 || {
    tail -n 60 "$own/step.log" >&2
    say "failed: $*"
    exit 1
  }
}

# Runs a function unless it has already run, as it is now written and with these arguments.
once() {
  local recipe
  recipe=$(declare -f "$1" && echo "$@")
  [ "$(cat "$own/$1.done" 2>/dev/null)" != "$recipe" ] || return 0
  say "${1//_/ } (once)"
  "$@"
  echo "$recipe" >"$own/$1.done"
}

apt_install() {
  local sudo=()
  [ "$(dpkg-query -W -f '${db:Status-Status}\n' "$@" 2>&1 | sort -u)" != installed ] || return 0
  [ "$(id -u)" = 0 ] || sudo=(sudo)
  quietly "${sudo[@]}" apt-get update
  quietly "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends "$@"
}

# Sets `apt` to an apt-get with lists of its own and nothing installed: use_own_apt TYPE ARCH.
use_own_apt() {
  local ID VERSION_CODENAME uri parts=main state=$own/apt
  eval "$(grep -E '^(ID|VERSION_CODENAME)=' /etc/os-release)"
  uri=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' "Release: $VERSION_CODENAME" | sed -n 1p)
  if [ "$ID" = ubuntu ]; then
    parts="main universe"
    [ "$2" = amd64 ] || uri=http://ports.ubuntu.com/ubuntu-ports
  fi
  rm -rf "$state"
  mkdir -p "$state"/{lists,archives}/partial
  touch "$state/status"
  echo "$1 [signed-by=/usr/share/keyrings/$ID-archive-keyring.gpg] $uri $VERSION_CODENAME $parts" >"$state/sources.list"
  apt=(apt-get -o Dir::Etc::SourceList="$state/sources.list" -o Dir::Etc::SourceParts=- -o Dir::State="$state"
    -o Dir::State::status="$state/status" -o Dir::Cache="$state" -o APT::Architecture="$2" -o APT::Architectures="$2"
    -o Debug::NoLocking=1)
  quietly "${apt[@]}" update
}

# Puts Python for another system in $own/python: install_python CONDA_PLATFORM.
install_python() {
  local conda
  conda=$(command -v micromamba || command -v mamba || command -v conda)
  rm -rf "$own/python"
  CONDA_OVERRIDE_WIN=10 CONDA_OVERRIDE_OSX=14.0 quietly "$conda" create --yes --prefix "$own/python" \
    --platform "$1" --override-channels --channel conda-forge "python=$python_version"
}
python_version=$(python -c 'import sys; print("%d.%d" % sys.version_info[:2])')

# Fills $own/prefix with all that Pumice links, from the distribution's sources: build_libraries TOOLCHAIN.
build_libraries() {
  local prefix=$own/prefix sources=$own/sources apt
  apt_install dpkg-dev
  use_own_apt deb-src amd64
  rm -rf "$prefix" "$sources"
  mkdir -p "$prefix"/{include,share/cmake} "$sources"
  (cd "$sources" && quietly "${apt[@]}" source glslang libjpeg-turbo libpng1.6 libzip zlib)

  cp -r "$host"/include/{CLI,eigen3,flatbuffers,fmt,nlohmann,toml++,vk_video,vulkan} "$prefix/include"
  cp -r "$host"/share/cmake/{CLI11,nlohmann_json} "$prefix/share/cmake"
  cp -r "$host/share/eigen3" "$prefix/share"
  mkdir -p "$prefix/lib/cmake"
  cp -r "$host/lib/cmake/tomlplusplus" "$prefix/lib/cmake"

  library() {
    quietly cmake -S "$2" -B "$sources/build-$1" -G Ninja --toolchain "$toolchain" -DCMAKE_BUILD_TYPE=Check \
      -DCMAKE_INSTALL_PREFIX="$prefix" -DCMAKE_FIND_ROOT_PATH="$prefix" -DCMAKE_INSTALL_LIBDIR:PATH=lib \
      -DBUILD_SHARED_LIBS=OFF -DCMAKE_POLICY_VERSION_MINIMUM=3.5 "${@:3}"
    quietly cmake --build "$sources/build-$1" --parallel "$jobs" --target install
  }
  local toolchain=$1
  library small "$cross/libraries" -DZLIB_SOURCE="$(echo "$sources"/zlib-*/)" -DPNG_SOURCE="$(echo "$sources"/libpng1.6-*/)"
  library jpeg "$sources"/libjpeg-turbo-*/ -DENABLE_SHARED=OFF -DWITH_{SIMD,TURBOJPEG}=OFF
  library zip "$sources"/libzip-*/ -DBUILD_{DOC,EXAMPLES,REGRESS,TOOLS}=OFF \
    -DENABLE_{BZIP2,COMMONCRYPTO,GNUTLS,LZMA,MBEDTLS,OPENSSL,WINDOWS_CRYPTO,ZSTD}=OFF
  library glslang "$sources"/glslang-*/ -DENABLE_{CTEST,HLSL,OPT,SPVREMAPPER}=OFF -DGLSLANG_TESTS=OFF
  rm -rf "$sources" "$own/apt"
}

# configure FOLDER TOOLCHAIN [OPTIONS...]. The build type has no flags of its own: optimising would triple the time.
configure() {
  quietly cmake -S "$root" -B "$1" -G Ninja --toolchain "$2" -DCMAKE_BUILD_TYPE=Check \
    -DFLATC="$host/bin/flatc" "${@:3}"
}

# Compiles the objects whose paths match, with this machine's headers of the libraries, and links nothing:
# compile_only PATTERN TOOLCHAIN [OPTIONS...].
compile_only() {
  local objects
  configure "$build-objects" "$2" -DCMAKE_FIND_ROOT_PATH="$host" -DCMAKE_PREFIX_PATH="$host" "${@:3}"
  mapfile -t objects < <(ninja -C "$build-objects" -t targets all | sed -n 's/\.o: .*/.o/p' | grep -E "$1")
  [ "${#objects[@]}" -gt 0 ] || { say "no object matches $1"; exit 1; }
  quietly ninja -C "$build-objects" -j "$jobs" -k 0 "${objects[@]}"
  say "${#objects[@]} units compile"
}
