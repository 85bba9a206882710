fn main() -> std::process::ExitCode {
    vwproxy::main()
}
