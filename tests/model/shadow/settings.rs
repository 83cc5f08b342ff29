//! The backends under test, and random settings for them and for the pool.

use super::{input::Fields, watched::Watched};
use device_buddy::{
    Buffer, Growth, PoolBuilder, Uninit,
    backend::{Addressable, Backend, Host, Sim},
};

/// What the models need to know of a backend.
pub trait Subject: Backend<Memory: Addressable, Handle = (), Usage = ()> + Clone + Default {
    /// The bytes of an inline descriptor.
    const HEADER: usize;

    /// The simulated device, if this is one.
    fn sim(&self) -> Option<&Sim>;

    /// Sets every byte to `mark`, or where there are no bytes, queues work on them.
    fn fill(buffer: Uninit<u8, Watched<Self>>, mark: u8) -> Buffer<u8, Watched<Self>>;

    /// # Safety
    ///
    /// These are the bytes of a live block that `fill` has filled.
    unsafe fn assert_filled(address: usize, size: usize, mark: u8);
}

impl Subject for Host {
    const HEADER: usize = 64;

    fn sim(&self) -> Option<&Sim> {
        None
    }

    fn fill(buffer: Uninit<u8, Watched<Self>>, mark: u8) -> Buffer<u8, Watched<Self>> {
        let marks = vec![mark; buffer.len()];
        buffer.init_from_slice(&marks).unwrap()
    }

    unsafe fn assert_filled(address: usize, size: usize, mark: u8) {
        // SAFETY: the caller's promise; `Host` exposes the provenance.
        let bytes: &[u8] =
            unsafe { std::slice::from_raw_parts(std::ptr::with_exposed_provenance(address), size) };
        let is_intact = bytes[0] == mark && bytes[1..] == bytes[..size - 1];
        assert!(is_intact, "the payload at {address:#x} has changed");
    }
}

impl Subject for Sim {
    const HEADER: usize = 0;

    fn sim(&self) -> Option<&Sim> {
        Some(self)
    }

    fn fill(buffer: Uninit<u8, Watched<Self>>, _mark: u8) -> Buffer<u8, Watched<Self>> {
        buffer.zeroed().unwrap()
    }

    unsafe fn assert_filled(_address: usize, _size: usize, _mark: u8) {}
}

/// The backend's page, which is the scale of every size in a model.
pub fn page_of(backend: &impl Backend) -> usize {
    backend.properties().ranges.unwrap().page
}

/// A small backend of any shape, and a pool's builder over it. Also returns the huge threshold.
pub fn decode<B: Subject>(
    mut fields: Fields,
    growth: Growth,
    mut backend: Watched<B>,
) -> (PoolBuilder<Watched<B>>, usize) {
    let page = page_of(&backend);
    let mut shape = |one_in: usize, unit: usize| {
        let byte = fields.index();
        (byte % one_in == 1).then_some((1 + byte / one_in) * unit)
    };

    backend.capacity = shape(4, 3 * page / 2).unwrap_or(512 * page);
    let properties = &mut backend.properties;
    // A device that others use too has less than it says.
    properties.capacity = backend.capacity * shape(64, 2).unwrap_or(1);
    properties.max_chunk = shape(8, page).unwrap_or(usize::MAX);
    let ranges = properties.ranges.as_mut().unwrap();
    ranges.span = shape(4, page).unwrap_or(1024 * page);
    ranges.piece = shape(2, 1).map(|pages| (1 + pages % 8) * page).or(ranges.piece);

    let limit = shape(2, page / 4).map(|bytes| bytes + bytes % 3);
    let first_chunk_size = shape(2, page / 4 + 1);
    let chunk_size = shape(2, page / 16 + 1).unwrap_or(page);
    let huge_threshold = shape(2, page / 16).unwrap_or(usize::MAX);

    let mut builder = device_buddy::Pool::builder(backend)
        .growth(growth)
        .chunk_size(chunk_size)
        .huge_threshold(huge_threshold);
    if let Some(bytes) = limit {
        builder = builder.limit(bytes);
    }
    if let Some(bytes) = first_chunk_size {
        builder = builder.first_chunk_size(bytes);
    }
    (builder, huge_threshold)
}
