# shellcheck shell=bash disable=SC2034
# The compilers and C libraries from conda-forge that the packages are built with. It is sourced.

# The oldest glibc that the packages run on.
oldest_glibc=2.28
toolchain_rust=1.94.0
toolchain=${XDG_CACHE_HOME:-$HOME/.cache}/rdma-gpu-bench/toolchain-$toolchain_rust
toolchain_packages=(
  "rust=$toolchain_rust" rust-std-{x86_64,aarch64}-unknown-linux-gnu"=$toolchain_rust"
  sysroot_linux-{64,aarch64}"=$oldest_glibc" gcc_impl_linux-{64,aarch64}"=14"
)
