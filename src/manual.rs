//! Compiles and runs the snippets of the README and of `docs/`.

macro_rules! pages {
    ($($(#[$condition:meta])? $name:ident: $path:literal,)+) => {$(
        $(#[$condition])?
        #[doc = include_str!($path)]
        struct $name;
    )+};
}

pages! {
    #[cfg(feature = "cuda")] Readme: "../README.md",
    Checks: "../docs/checks.md",
    #[cfg(feature = "cuda")] Cuda: "../docs/cuda.md",
    #[cfg(feature = "cuda")] CudaByAddress: "../docs/cuda-by-address.md",
    Memory: "../docs/memory.md",
    Planner: "../docs/planner.md",
    Pool: "../docs/pool.md",
    #[cfg(feature = "trace")] Recording: "../docs/recording.md",
    #[cfg(feature = "runtime")] Runtime: "../docs/runtime.md",
    Steps: "../docs/steps.md",
    #[cfg(feature = "wgpu")] Wgpu: "../docs/wgpu.md",
    Workspaces: "../docs/workspaces.md",
}
