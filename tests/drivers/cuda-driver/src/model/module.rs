//! Modules, their functions, and kernel launches.

use std::sync::Arc;

use super::access::{Agent, Operation};
use super::contents::Contents;
use super::history::Mode;
use super::kernels::{Floats, KERNELS, Kernel, Plan};
use super::storage::{Piece, gather, scatter};
use super::{Driver, next_serial};
use crate::status::{Code, Outcome, misuse, require};

pub struct Module {
    pub device: usize,
    entries: Vec<String>,
}

pub struct Function {
    module: usize,
    kernel: &'static Kernel,
}

pub struct LaunchShape {
    pub grid: [u32; 3],
    pub block: [u32; 3],
}

impl LaunchShape {
    fn check(&self) -> Outcome {
        let Self { grid, block } = self;
        let fits = |sizes: &[u32; 3], limits: [u32; 3]| {
            sizes.iter().zip(limits).all(|(size, limit)| (1..=limit).contains(size))
        };
        require!(
            fits(grid, [i32::MAX as u32, 65535, 65535])
                && fits(block, [1024, 1024, 64])
                && block.iter().product::<u32>() <= 1024,
            "a grid of {grid:?} with blocks of {block:?} cannot be launched"
        );
        Ok(())
    }
}

impl Driver {
    pub fn load_module(&mut self, ptx: &str) -> Outcome<usize> {
        let device = self.current_device()?;
        let words: Vec<_> =
            ptx.split(|c: char| c.is_whitespace() || c == '(').filter(|w| !w.is_empty()).collect();
        let declarations = words.windows(2).filter(|pair| pair[0] == ".entry");
        let entries: Vec<_> = declarations.map(|pair| pair[1].to_owned()).collect();
        if entries.is_empty() {
            return Err(Code::INVALID_PTX.into());
        }
        let handle = next_serial();
        self.modules.insert(handle, Module { device, entries });
        Ok(handle)
    }

    pub fn unload_module(&mut self, module: usize) -> Outcome {
        self.current_device()?;
        self.module(module)?;
        self.modules.remove(&module);
        self.functions.retain(|_, function| function.module != module);
        Ok(())
    }

    pub fn function(&mut self, module: usize, name: &str) -> Outcome<usize> {
        self.current_device()?;
        if !self.module(module)?.entries.iter().any(|entry| entry == name) {
            return Err(Code::NOT_FOUND.into());
        }
        let kernel = KERNELS.iter().find(|kernel| kernel.name == name).ok_or_else(|| {
            misuse(Code::NOT_SUPPORTED, format!("the stand-in has no built-in kernel `{name}`"))
        })?;
        let handle = next_serial();
        self.functions.insert(handle, Function { module, kernel });
        Ok(handle)
    }

    /// `read_arguments` fetches the arguments, given their sizes.
    pub fn launch(
        &mut self,
        function: usize,
        shape: LaunchShape,
        stream: usize,
        read_arguments: impl FnOnce(&[usize]) -> Vec<u64>,
    ) -> Outcome {
        let queue = self.queue(stream)?;
        let &Function { module, kernel } = self.functions.get(&function).ok_or_else(|| {
            misuse(Code::INVALID_HANDLE, format!("{function:#x} is not a live function"))
        })?;
        let device = self.module(module)?.device;
        if device != self.timeline.device(queue) {
            let stream = self.timeline.describe(queue);
            let what = format!("a kernel of device {device} cannot be launched on {stream}");
            return Err(misuse(Code::INVALID_HANDLE, what));
        }
        shape.check()?;
        let Plan { reads, writes, compute } = (kernel.plan)(&read_arguments(kernel.parameters))?;
        let reads = self.resolve_floats(&reads, device, Mode::Read)?;
        let writes = self.resolve_floats(&writes, device, Mode::Write)?;
        let effect = Arc::new(move |source: &[Piece], target: &[Piece]| {
            let bytes = gather(source).to_vec();
            let input: Vec<_> =
                bytes.as_chunks().0.iter().map(|&b| f32::from_ne_bytes(b)).collect();
            let output = compute(&input).into_iter().flat_map(f32::to_ne_bytes).collect();
            scatter(&Contents::from_vec(output), target);
        });
        let agent = Agent::Kernel(device);
        self.issue(queue, Operation { agent, reads, writes, effect: Some(effect) })
    }

    fn resolve_floats(&self, list: &[Floats], device: usize, mode: Mode) -> Outcome<Vec<Piece>> {
        let mut pieces = Vec::new();
        for &Floats { address, count } in list {
            require!(address.is_multiple_of(4), "{address:#x} is misaligned for a float");
            pieces.extend(self.resolve(address, count * 4, Agent::Kernel(device), mode)?);
        }
        Ok(pieces)
    }

    fn module(&self, module: usize) -> Outcome<&Module> {
        let unknown = || misuse(Code::INVALID_HANDLE, format!("{module:#x} is not a live module"));
        self.modules.get(&module).ok_or_else(unknown)
    }
}
