fn main() -> std::process::ExitCode {
    rdma_gpu_bench::main()
}
