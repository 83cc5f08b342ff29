//! A backend with no memory, whose streams run on a [`Timeline`].

use super::timeline::{Clock, Timeline};
use device_buddy::backend::{
    Backend, BackendError, DeviceMemory, Properties, Ranges, Region, Span,
};
use std::{
    cell::Cell,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

pub const PAGE: usize = 2 << 20;
const ALIGNMENT: usize = 256;

thread_local! {
    /// The queue that `Stream::PerThread` means here. It can be read while the thread ends.
    pub static OWN_QUEUE: Cell<usize> = const { Cell::new(usize::MAX) };
}

pub enum Stream {
    /// With a share of the queue's token, which shows who still holds the stream.
    Queue(usize, #[allow(dead_code, reason = "only counted")] Arc<()>),
    PerThread,
}

impl Stream {
    pub fn queue(&self) -> usize {
        match self {
            Self::Queue(queue, _) => *queue,
            Self::PerThread => OWN_QUEUE.get(),
        }
    }
}

#[derive(Default)]
pub struct Device {
    pub timeline: Timeline,
    /// Whether an idle stream gives no fence. A backend need not know that it is idle.
    pub reports_idle: bool,
    /// No memory may be returned, as during a graph capture.
    pub is_capturing: bool,
    /// How often the pool asked about that, and how often the host had to block.
    pub capture_queries: u64,
    pub host_waits: u64,
    /// Kept rather than raised: a panic in the pool's `Drop` would hide the first.
    pub violations: Vec<String>,
    tokens: Vec<Arc<()>>,
    top: usize,
}

impl Device {
    pub fn add_queue(&mut self) -> usize {
        self.tokens.push(Arc::default());
        self.timeline.add_queue()
    }

    pub fn stream(&self, queue: usize) -> Stream {
        Stream::Queue(queue, Arc::clone(&self.tokens[queue]))
    }

    /// The queues of which some `Stream` exists.
    pub fn held_queues(&self) -> Vec<usize> {
        self.timeline.queues().filter(|&queue| Arc::strong_count(&self.tokens[queue]) > 1).collect()
    }

    fn take_addresses(&mut self, size: usize, align: usize) -> Result<Region<()>, BackendError> {
        let address = self.top.max(PAGE + ALIGNMENT).next_multiple_of(align);
        self.top = address + size;
        Ok(Region::new(address, size, ()))
    }

    fn take_back(&mut self, address: usize, size: usize) -> Result<(), BackendError> {
        if let Some(work) = self.timeline.racing(&(address..address + size), None) {
            self.violations.push(format!("{address:#x} was returned under {work:x?}"));
        }
        if self.is_capturing {
            self.violations.push(format!("{address:#x} was returned during a capture"));
        }
        Ok(())
    }
}

/// Clones share one device.
#[derive(Clone, Default)]
pub struct Clocked(Arc<Mutex<Device>>);

impl Clocked {
    pub fn device(&self) -> MutexGuard<'_, Device> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

const NO_BYTES: BackendError = BackendError::Unsupported("the model launches its work itself");

// SAFETY: regions are disjoint and aligned, and there are no bytes to reach.
unsafe impl Backend for Clocked {
    type Memory = DeviceMemory;
    type Handle = ();
    type Stream = Stream;
    type Fence = Clock;
    type Usage = Mutex<Vec<(u64, Clock)>>;

    fn properties(&self) -> Properties {
        let mut properties = Properties::new(ALIGNMENT);
        properties.ranges = Some(Ranges::new(PAGE, 1024 * PAGE));
        properties
    }

    fn allocate(&self, size: usize) -> Result<Region<()>, BackendError> {
        self.device().take_addresses(size, ALIGNMENT)
    }

    unsafe fn release(&self, region: &Region<()>) -> Result<(), BackendError> {
        self.device().take_back(region.address, region.size)
    }

    fn reserve_range(&self, size: usize) -> Result<Region<()>, BackendError> {
        self.device().take_addresses(size, PAGE)
    }

    unsafe fn map(&self, _: &Region<()>, _: usize, _: usize) -> Result<(), BackendError> {
        Ok(())
    }

    unsafe fn unmap(&self, range: &Region<()>, at: usize, size: usize) -> Result<(), BackendError> {
        self.device().take_back(range.address + at, size)
    }

    unsafe fn release_range(&self, range: &Region<()>) -> Result<(), BackendError> {
        self.device().take_back(range.address, range.size)
    }

    /// A growable buffer zeroes what it gains, and the model then launches work on that.
    unsafe fn zero(&self, _: Span<'_, Self>) -> Result<(), BackendError> {
        Ok(())
    }

    unsafe fn write(&self, _: Span<'_, Self>, _: &[u8]) -> Result<(), BackendError> {
        Err(NO_BYTES)
    }

    unsafe fn read(&self, _: Span<'_, Self>, _: &mut [u8]) -> Result<(), BackendError> {
        Err(NO_BYTES)
    }

    unsafe fn copy(&self, _: Span<'_, Self>, _: Span<'_, Self>) -> Result<(), BackendError> {
        Err(NO_BYTES)
    }

    fn home_stream(&self) -> Stream {
        self.device().stream(0)
    }

    fn fence(&self, stream: &Stream) -> Result<Option<Clock>, BackendError> {
        let device = &mut *self.device();
        let end = device.timeline.end_of(stream.queue());
        Ok((!(device.reports_idle && device.timeline.query(&end))).then_some(end))
    }

    fn has_passed(&self, fence: &Clock) -> Result<bool, BackendError> {
        Ok(self.device().timeline.query(fence))
    }

    fn wait(&self, fence: &Clock) -> Result<(), BackendError> {
        let device = &mut *self.device();
        device.host_waits += u64::from(!device.timeline.query(fence));
        device.timeline.wait(fence);
        Ok(())
    }

    fn follow(&self, stream: &Stream, fence: &Clock) -> Result<(), BackendError> {
        self.device().timeline.follow(stream.queue(), fence);
        Ok(())
    }

    fn stream_id(&self, stream: &Stream) -> Result<u64, BackendError> {
        Ok(match stream {
            Stream::Queue(queue, _) => *queue as u64,
            Stream::PerThread => u64::MAX,
        })
    }

    fn stream_of_this_thread(&self, stream: &Stream) -> Option<Stream> {
        matches!(stream, Stream::PerThread).then(|| self.device().stream(stream.queue()))
    }

    fn may_release(&self, _: &Stream) -> Result<bool, BackendError> {
        let mut device = self.device();
        device.capture_queries += 1;
        Ok(!device.is_capturing)
    }

    fn is_unused(&self, usage: &Self::Usage) -> bool {
        usage.lock().unwrap().is_empty()
    }

    fn note_use(
        &self,
        usage: &Self::Usage,
        _home: &Stream,
        stream: &Stream,
    ) -> Result<(), BackendError> {
        let end = self.device().timeline.end_of(stream.queue());
        usage.lock().unwrap().push((stream.queue() as u64, end));
        Ok(())
    }

    fn fences_of(&self, usage: &Self::Usage) -> Result<Vec<(u64, Clock)>, BackendError> {
        Ok(usage.lock().unwrap().clone())
    }
}
