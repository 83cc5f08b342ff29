//! Models of other allocators' policies, to hold our figures against. They keep books and no memory.

mod buddy;
mod torch;

use super::script::Step;
use buddy::Buddy;
use torch::Torch;

/// An allocator's policy, as modelled here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Policy {
    /// PyTorch's caching allocator with its default settings.
    TorchDefault,
    /// The same with `expandable_segments`.
    TorchExpandable,
    /// A buddy allocator that rounds to powers of two from 256 bytes, in chunks of at least 2 MiB.
    PowerOfTwo,
}

impl Policy {
    /// Its name in reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::TorchDefault => "PyTorch default",
            Self::TorchExpandable => "PyTorch expandable",
            Self::PowerOfTwo => "power-of-two buddy",
        }
    }
}

/// What a model of a policy would have reserved. It is not a measurement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Modelled {
    /// The policy.
    pub policy: Policy,
    /// The most that it held, up to any failure.
    pub peak_reserved_bytes: usize,
    /// The line at which it would have passed the pool's limit, even after releasing what it could.
    pub failed_at_line: Option<u64>,
}

/// Wide enough that no sum of sizes overflows.
type Size = u128;

trait Model {
    /// The new block's address, or `None` if that would take more than the limit.
    fn alloc(&mut self, size: Size, stream: u16) -> Option<Size>;
    fn free(&mut self, address: Size);
    fn reserved(&self) -> Size;
}

struct Run {
    model: Box<dyn Model>,
    /// The address in each of the script's slots.
    slots: Vec<Option<Size>>,
    result: Modelled,
}

/// All models, or none, fed the same steps.
#[derive(Default)]
pub struct Models(Vec<Run>);

impl Models {
    pub fn all(limit: Option<usize>) -> Self {
        let limit = limit.unwrap_or(usize::MAX) as Size;
        let run = |policy, model| Run {
            model,
            slots: Vec::new(),
            result: Modelled { policy, peak_reserved_bytes: 0, failed_at_line: None },
        };
        Self(vec![
            run(Policy::TorchDefault, Box::new(Torch::new(limit, false)) as Box<dyn Model>),
            run(Policy::TorchExpandable, Box::new(Torch::new(limit, true))),
            run(Policy::PowerOfTwo, Box::new(Buddy::new(limit))),
        ])
    }

    pub fn perform(&mut self, step: &Step) {
        for Run { model, slots, result } in &mut self.0 {
            slots.resize(slots.len().max(step.slot + 1), None);
            match step.size {
                _ if result.failed_at_line.is_some() => continue,
                Some(0) => {}
                Some(size) => {
                    slots[step.slot] = model.alloc(size as Size, step.place.stream);
                    result.failed_at_line = slots[step.slot].is_none().then_some(step.line);
                }
                None => slots[step.slot].take().into_iter().for_each(|at| model.free(at)),
            }
            result.peak_reserved_bytes = result.peak_reserved_bytes.max(model.reserved() as usize);
        }
    }

    /// What each holds now, unless it has failed.
    pub fn reserved(&self) -> impl Iterator<Item = Option<usize>> {
        let of =
            |run: &Run| run.result.failed_at_line.is_none().then(|| run.model.reserved() as usize);
        self.0.iter().map(of)
    }

    pub fn results(&self) -> Vec<Modelled> {
        self.0.iter().map(|run| run.result).collect()
    }
}
