//! Misuse that does not compile. More such tests stand with the types that they are about.
//!
//! Each has a twin that compiles, and that differs from it in one line. Error codes are checked only
//! through `scripts/strict-rustdoc`.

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
    ABufferIsCopiedOntoItself: "E0502", "let y = pool.alloc_zeroed::<u32>(8)?;", "x.copy_from(&x)?;", "x.copy_from(&y)?;";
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
    AWritableViewIsMadeFromASharedBorrow: "E0277", "", "ViewMut::<u32>::from(&x);", "ViewMut::<u32>::from(&mut x);";
    AViewIsWrittenUnderItsPart: "E0502", "let mut all = x.as_view_mut(); let part = all.view(..1)?;", "all[0] = 1; part[0];", "part[0]; all[0] = 1;";
    AnOutputIsAlsoAnInput: "E0502", "let y = pool.alloc_zeroed::<u32>(8)?;", "[workspace::Arg::input(\"a\", &x), workspace::Arg::output(\"b\", &mut x)];", "[workspace::Arg::input(\"a\", &y), workspace::Arg::output(\"b\", &mut x)];";
    ASlotOutlivesItsLease: "E0505", "let lease = workspace::MemoryGroup::new().allocate(&pool, 1)?.acquire(&pool)?; let slot = lease.read::<u8>(\"a\")?;", "drop(lease); slot.len();", "slot.len(); drop(lease);";
    ALeaseRewindsUnderASlot: "E0502", "let mut lease = workspace::MemoryGroup::new().allocate(&pool, 1)?.acquire(&pool)?; let slot = lease.write::<u8>(\"a\")?;", "lease.rewind(); slot.len();", "slot.len(); lease.rewind();";
    APushOutlivesItsStack: "E0505", "let mut stack = workspace::Scratch::new(&pool)?; let push = stack.frame().push::<u8>(1)?;", "drop(stack); push[0];", "push[0]; drop(stack);";
    AFrameIsDuplicated: "E0382", "let mut stack = workspace::Scratch::new(&pool)?; let frame = stack.frame();", "drop((frame, frame));", "drop(frame);";
    AFrameMovesToAnotherThread: "E0277", "let mut stack = workspace::Scratch::new(&pool)?; fn send(_: impl Send) {}", "send(stack.frame());", "send(stack.frame().push::<u8>(1)?);";
    #[cfg(feature = "wgpu")]
    AScopeReadsUninitialisedMemory: "E0277", "let gpu = Pool::builder(Wgpu::open()?).build()?; let mut scope = interop::wgpu::CommandScope::new(&gpu)?; let new = gpu.alloc_bytes(8)?;", "scope.read::<u8>(&new)?;", "scope.read::<u8>(&new.zeroed()?)?;";
    #[cfg(feature = "wgpu")]
    AScopeWritesASharedBuffer: "E0277", "let gpu = Pool::builder(Wgpu::open()?).build()?; let mut scope = interop::wgpu::CommandScope::new(&gpu)?; let mut y = gpu.alloc_zeroed::<u8>(8)?.into_shared();", "scope.write::<u8>(&mut y)?;", "scope.read::<u8>(&y)?;";
    #[cfg(feature = "wgpu")]
    AScopeIsOvertakenByARead: "E0502", "let gpu = Pool::builder(Wgpu::open()?).build()?; let mut scope = interop::wgpu::CommandScope::new(&gpu)?; let mut y = gpu.alloc_zeroed::<u8>(8)?; scope.write(&mut y)?;", "y.read_to_vec()?; scope.submit()?;", "scope.submit()?; y.read_to_vec()?;";
    #[cfg(feature = "wgpu")]
    AStepEndsUnderAScope: "E0502", "let gpu = Pool::builder(Wgpu::open()?).build()?; let mut scope = interop::wgpu::CommandScope::new(&gpu)?; let mut lease = workspace::MemoryGroup::new().allocate(&gpu, 1)?.acquire(&gpu)?; scope.write(lease.write::<u8>(\"a\")?)?;", "lease.next_step(); scope.submit()?;", "scope.submit()?; lease.next_step();";
    #[cfg(feature = "wgpu")]
    AChunkIsReachedSafely: "E0133", "let mut scope = interop::wgpu::CommandScope::new(&Pool::builder(Wgpu::open()?).build()?)?;", "scope.with_raw([], |_, _| ())?;", "unsafe { scope.with_raw([], |_, _| ()) }?;";
    #[cfg(feature = "cuda")]
    CudarcWritesASharedBuffer: "E0277", "let gpu = Pool::builder(Cuda::open(0)?).build()?; let mut y = gpu.alloc_zeroed::<u8>(8)?;", "gpu.stream().memset_zeros::<u8, _>(&mut y.into_shared())?;", "gpu.stream().memset_zeros::<u8, _>(&mut y)?;";
    #[cfg(feature = "cuda")]
    ALentSliceIsKept: "E0507", "let y = Pool::builder(Cuda::open(0)?).build()?.alloc_zeroed::<u8>(8)?;", "unsafe { y.with_cuda_slice(|slice| drop(*slice)) }?;", "unsafe { y.with_cuda_slice(|slice| slice.len()) }?;";
    #[cfg(feature = "cuda")]
    ASliceIsLentSafely: "E0133", "let y = Pool::builder(Cuda::open(0)?).build()?.alloc_zeroed::<u8>(8)?;", "y.with_cuda_slice(|slice| slice.len())?;", "unsafe { y.with_cuda_slice(|slice| slice.len()) }?;";
    #[cfg(feature = "cuda")]
    CudarcReadsPastABuffer: "E0277", "let gpu = Pool::builder(Cuda::open(0)?).build()?; let y = gpu.alloc_zeroed::<u8>(8)?;", "gpu.stream().memcpy_dtoh(&y, &mut [0u8; 999])?;", "y.memcpy_dtoh(gpu.stream(), &mut [0u8; 999])?;";
    #[cfg(feature = "cuda")]
    ADevicePtrIsMadeSafely: "E0133", "let y = Pool::builder(Cuda::open(0)?).build()?.alloc_zeroed::<u8>(8)?;", "y.as_device_ptr();", "unsafe { y.as_device_ptr() };";
    #[cfg(feature = "cuda")]
    ABufferIsFreedUnderItsUse: "E0505", "let gpu = Pool::builder(Cuda::open(0)?).build()?; let y = gpu.alloc_zeroed::<u8>(8)?; let _use = interop::cudarc::OnStream::read(&y, gpu.stream())?;", "drop(y); drop(_use);", "drop(_use); drop(y);";
    #[cfg(feature = "cuda")]
    CudarcReadsUninitialisedMemory: "E0599", "let gpu = Pool::builder(Cuda::open(0)?).build()?; let new = gpu.alloc_bytes(8)?;", "unsafe { new.as_device_ptr() };", "unsafe { new.zeroed()?.as_device_ptr() };";
    #[cfg(feature = "cuda")]
    PinnedMemoryIsReadWithoutAWait: "E0608", "let mut y = Pool::builder(Pinned::open(0)?).build()?.alloc_zeroed::<u8>(8)?;", "y[0];", "y.as_cells()?[0].get();";
    #[cfg(feature = "runtime")]
    ARunningStateIsTouched: "E0382", "let cpu = runtime::DeviceManager::builder(\"cpu\", Host::new()).start()?; let state = cpu.state(\"f\")?; let run = cpu.run(state, ())?;", "state.read::<u8>(\"y\")?;", "run.wait().state.read::<u8>(\"y\")?;";
    #[cfg(feature = "runtime")]
    AResultIsTakenTwice: "E0382", "let cpu = runtime::DeviceManager::builder(\"cpu\", Host::new()).start()?; let run = cpu.run(cpu.state(\"f\")?, ())?;", "run.then(drop); run.wait();", "run.wait();";
}
