//! A step's plan, and which of its slots may be used now.
//!
//! Slots are taken in their order. The plan keeps a slot apart from all later ones until it is *due*,
//! so a buffer can be in the way only if it is still live then. Those are kept in a list, which is
//! empty while a step follows the plan.

#![forbid(unsafe_code)]

use super::{layout::Layout, recording::StepTrace};
use crate::{
    alloc::{Request, Site},
    plan::{Item, PlanError, Planner},
};

/// How far ahead a request that strays looks for its slot.
const LOOKAHEAD: usize = 16;
/// With more late buffers than this, no slot is checked against them, and none is taken.
const MOST_LATE: usize = 32;

const NONE: u32 = u32::MAX;
/// The offset of a buffer that outlived the recorded step.
const UNPLANNED: usize = usize::MAX;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Use {
    None,
    OnTime,
    /// Its place in the list of late ones.
    Late(u32),
}

#[derive(Clone, Copy)]
struct Slot {
    size: usize,
    offset: usize,
    /// The first slot that may overlap this one.
    due: u32,
    /// How many of the slots that are due here have a buffer that is not known to be late.
    awaited: u32,
    usage: Use,
}

/// What only a step that strays needs.
#[derive(Clone, Copy)]
struct Detail {
    site: Option<Site>,
    /// The slots that are due here form a list.
    first_due: u32,
    next_due: u32,
}

pub struct Schedule {
    /// The last has no bytes, and stands for the step's end.
    slots: Vec<Slot>,
    details: Vec<Detail>,
    next: usize,
    late: Vec<u32>,
    /// The size of each region. There are several only if one chunk cannot hold them all.
    pub regions: Vec<usize>,
    /// An offset has the number of its region from this bit on.
    region_shift: u32,
    pub lower_bound: usize,
    /// What the region needs, so that each slot is aligned.
    pub align: usize,
}

impl Schedule {
    pub fn empty() -> Self {
        Self::with_slots(Vec::new(), Vec::new())
    }

    fn with_slots(mut slots: Vec<Slot>, mut details: Vec<Detail>) -> Self {
        slots.push(Slot::new(0, UNPLANNED, NONE));
        details.push(Detail { site: None, first_due: NONE, next_due: NONE });
        for (index, slot) in slots.iter().enumerate().filter(|(_, slot)| slot.due != NONE) {
            let first = &mut details[slot.due as usize].first_due;
            details[index].next_due = std::mem::replace(first, index as u32);
        }
        let (late, regions, region_shift) = (Vec::new(), Vec::new(), usize::BITS - 1);
        Self { slots, details, next: 0, late, regions, region_shift, lower_bound: 0, align: 1 }
    }

    /// Every offset is a multiple of `granule`, a power of two, and no region has more than `max_chunk` bytes unless one buffer does.
    pub fn plan(
        trace: &StepTrace,
        (granule, max_chunk): (usize, usize),
        planner: &Planner,
    ) -> Result<Self, PlanError> {
        let ended =
            || trace.0.iter().zip(0..).filter_map(|(it, at)| Some((it, at..it.end?.into())));
        let align = ended().map(|(it, _)| it.align).fold(granule, usize::max);
        let items = Vec::from_iter(ended().map(|(it, lifetime)| {
            let (size, align) = (it.size.div_ceil(granule), it.align.div_ceil(granule));
            (Item::new(lifetime, size).aligned(align), size)
        }));
        let most = max_chunk.saturating_sub(align - granule) / granule;
        let layout = Layout::new(&items, most, planner)?;
        let bytes = |granules: &usize| granules.checked_mul(granule).ok_or(PlanError::TooLarge);
        let regions = layout.heights.iter().map(bytes).collect::<Result<Vec<_>, _>>()?;
        let region_shift = usize::BITS - 1 - regions.len().next_power_of_two().ilog2();
        if regions.iter().any(|size| size >> region_shift > 0) {
            return Err(PlanError::TooLarge);
        }

        let mut offsets = layout
            .places
            .iter()
            .map(|(region, offset)| (region << region_shift) | (offset * granule));
        let slots = trace.0.iter().map(|it| {
            let offset = it.end.and_then(|_| offsets.next()).unwrap_or(UNPLANNED);
            Slot::new(it.size, offset, it.end.unwrap_or(NONE))
        });
        let details = trace.0.iter().map(|it| Some(it.site));
        let details = details.map(|site| Detail { site, first_due: NONE, next_due: NONE });
        Ok(Self {
            regions,
            region_shift,
            lower_bound: layout.lower_bound * granule,
            align,
            ..Self::with_slots(slots.collect(), details.collect())
        })
    }

    /// The slot and the offset for a request, if it is next and nothing is late.
    #[inline(always)]
    pub fn take_next(&mut self, request: Request<'_>) -> Option<(u32, usize)> {
        let (index, slot) = (self.next, &self.slots[self.next]);
        (slot.awaited == 0 && self.late.is_empty() && slot.suits(request, self.align)).then(|| {
            self.next += 1;
            self.occupy(index)
        })
    }

    /// Like `take_next`, for any request. One that has no slot nearby leaves the step where it is.
    pub fn take(&mut self, request: Request<'_>) -> Result<(u32, usize), Miss> {
        let is_its_own = |&index: &usize| match self.slots[index] {
            // The site too, or a buffer that was made only once would use up another's turn.
            Slot { offset: UNPLANNED, size, .. } => {
                size == request.size && self.details[index].site == Some(request.site)
            }
            slot => slot.size == request.size,
        };
        let nearby = self.next..self.slots.len().min(self.next + LOOKAHEAD);
        let index = { nearby }.find(is_its_own).ok_or(Miss::Strayed)?;
        self.pass(index + 1);
        match self.slots[index] {
            Slot { offset: UNPLANNED, .. } => Err(Miss::Outlives),
            slot if slot.suits(request, self.align) && self.is_clear(&slot) => {
                Ok(self.occupy(index))
            }
            _ => Err(Miss::Strayed),
        }
    }

    fn is_clear(&self, slot: &Slot) -> bool {
        let is_apart = |late: &Slot| {
            late.offset + late.size <= slot.offset || slot.offset + slot.size <= late.offset
        };
        self.late.len() <= MOST_LATE
            && self.late.iter().all(|&at| is_apart(&self.slots[at as usize]))
    }

    #[inline(always)]
    fn occupy(&mut self, index: usize) -> (u32, usize) {
        self.slots[index].usage = Use::OnTime;
        let Slot { due, offset, .. } = self.slots[index];
        self.slots[due as usize].awaited += 1;
        (index as u32, offset)
    }

    /// Moves on to slot `end`. Whatever is due before it and still live is late.
    fn pass(&mut self, end: usize) {
        for index in std::mem::replace(&mut self.next, end)..end {
            if std::mem::take(&mut self.slots[index].awaited) == 0 {
                continue;
            }
            let mut due = self.details[index].first_due;
            while let Some(slot) = self.slots.get_mut(due as usize) {
                if slot.usage == Use::OnTime {
                    slot.usage = Use::Late(self.late.len() as u32);
                    self.late.push(due);
                }
                due = self.details[due as usize].next_due;
            }
        }
    }

    #[inline(always)]
    pub fn vacate(&mut self, index: u32) {
        let slot = &mut self.slots[index as usize];
        match (std::mem::replace(&mut slot.usage, Use::None), slot.due) {
            (Use::Late(place), _) => self.forget_late(place),
            (_, due) => self.slots[due as usize].awaited -= 1,
        }
    }

    #[cold]
    fn forget_late(&mut self, place: u32) {
        self.late.swap_remove(place as usize);
        if let Some(&moved) = self.late.get(place as usize) {
            self.slots[moved as usize].usage = Use::Late(place);
        }
    }

    /// The region that an offset lies in, and the offset within that.
    #[inline(always)]
    pub fn locate(&self, offset: usize) -> (usize, usize) {
        (offset >> self.region_shift, offset & ((1 << self.region_shift) - 1))
    }

    pub fn height(&self) -> usize {
        self.regions.iter().sum()
    }

    pub fn offset_of(&self, index: u32) -> usize {
        self.slots[index as usize].offset
    }

    pub fn restart(&mut self) {
        self.pass(self.slots.len());
        self.next = 0;
    }
}

/// Why a request gets no slot.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Miss {
    Strayed,
    /// As in the recorded step, whose buffer outlived it.
    Outlives,
}

impl Slot {
    fn new(size: usize, offset: usize, due: u32) -> Self {
        Self { size, offset, due, awaited: 0, usage: Use::None }
    }

    #[inline(always)]
    fn suits(&self, request: Request<'_>, region_align: usize) -> bool {
        let is_aligned = (self.offset | region_align) & (request.align - 1) == 0;
        self.size == request.size && self.offset != UNPLANNED && is_aligned
    }
}
