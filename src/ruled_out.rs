//! Misuse that does not compile. More such tests stand with the types that they are about.
//!
//! Stable Rust does not check a test's error code, so each has a twin that compiles, and that differs
//! from it in one line.

macro_rules! ruled_out {
    ($($(#[$condition:meta])? $name:ident: $code:literal, $setup:literal, $wrong:literal, $right:literal;)+) => {$(
        $(#[$condition])?
        #[doc = concat!("```compile_fail,", $code, "\n", program!($setup, $wrong), "```")]
        #[doc = concat!("```no_run\n", program!($setup, $right), "```")]
        struct $name;
    )+};
}

macro_rules! program {
    ($setup:literal, $last:literal) => {
        concat!(
            "use device_buddy::{backend::*, *};\n",
            "let (pool, sim) = (Pool::builder(Host::new()).build()?, Pool::builder(Sim::new()).build()?);\n",
            "let mut x = pool.alloc_zeroed::<u32>(8)?;\n",
            $setup,
            "\n",
            $last,
            "\nOk::<(), Box<dyn std::error::Error>>(())\n"
        )
    };
}

ruled_out! {
    AViewOutlivesItsBuffer: "E0505", "let view = x.as_view();", "drop(x); view[0];", "view[0]; drop(x);";
    TwoViewsWriteAtOnce: "E0499", "let mut a = x.view_mut(..4)?;", "x.view_mut(..4)?; a[0] = 1;", "a[0] = 1; x.view_mut(..4)?;";
    ABufferIsCopiedOntoItself: "E0502", "let y = pool.alloc_zeroed(8)?;", "x.copy_from(&x)?;", "x.copy_from(&y)?;";
    AWritableViewIsDuplicated: "E0382", "let view = x.as_view_mut();", "drop((view, view));", "drop(view);";
    ASharedBufferIsWritten: "E0594", "let mut shared = x.into_shared();", "shared[0] = 1;", "shared[0];";
    ABufferIsFreedTwice: "E0382", "", "x.free()?; drop(x);", "x.free()?;";
    AnUninitialisedBufferIsRead: "E0599", "let new = sim.alloc_bytes(8)?;", "new.read_to_vec()?;", "new.zeroed()?.read_to_vec()?;";
    AnUninitialisedBufferIsCopied: "E0277", "let new = pool.alloc_uninit::<u32>(8)?;", "x.copy_from(&new)?;", "x.copy_from(&new.zeroed()?)?;";
    InitialisationIsAssumedSafely: "E0133", "let new = pool.alloc_bytes(0)?;", "new.assume_init();", "unsafe { new.assume_init() };";
    ElementsHaveInvalidValues: "E0277", "", "pool.alloc_zeroed::<&u8>(1)?;", "pool.alloc_zeroed::<u8>(1)?;";
    ACastMakesInvalidValues: "E0277", "", "x.cast::<bool>()?;", "x.cast::<u8>()?;";
    BackendsAreMixed: "E0277", "let y = sim.alloc_zeroed::<u32>(8)?;", "x.copy_from(&y)?;", "x.write_from(&y.read_to_vec()?)?;";
    AnAddressIsFreedSafely: "E0133", "let address = x.into_raw();", "pool.free_raw(address)?;", "unsafe { pool.free_raw(address) }?;";
    AGrowableShrinksUnderAView: "E0502", "let mut cache = pool.alloc_growable::<u8>(8)?; let view = cache.as_view();", "cache.resize(0)?; view.len();", "view.len(); cache.resize(0)?;";
    ARegionIsReleasedSafely: "E0133", "let region = pool.backend().allocate(4096)?;", "pool.backend().release(&region)?;", "unsafe { pool.backend().release(&region) }?;";
    #[cfg(feature = "cuda")]
    CudarcReadsUninitialisedMemory: "E0277", "let gpu = Pool::builder(Cuda::open(0)?).build()?; let new = gpu.alloc_bytes(8)?;", "gpu.stream().clone_dtoh::<u8, _>(&new)?;", "gpu.stream().clone_dtoh::<u8, _>(&new.zeroed()?)?;";
    #[cfg(feature = "cuda")]
    PinnedMemoryIsReadWithoutAWait: "E0608", "let mut y = Pool::builder(Pinned::open(0)?).build()?.alloc_zeroed::<u8>(8)?;", "y[0];", "y.as_cells()?[0].get();";
    #[cfg(feature = "runtime")]
    ARunningStateIsTouched: "E0382", "let cpu = runtime::DeviceManager::builder(\"cpu\", Host::new()).start()?; let state = cpu.state(\"f\")?; let run = cpu.run(state, ())?;", "state.read::<u8>(\"y\")?;", "run.wait().state.read::<u8>(\"y\")?;";
    #[cfg(feature = "runtime")]
    AResultIsTakenTwice: "E0382", "let cpu = runtime::DeviceManager::builder(\"cpu\", Host::new()).start()?; let run = cpu.run(cpu.state(\"f\")?, ())?;", "run.then(drop); run.wait();", "run.wait();";
}
