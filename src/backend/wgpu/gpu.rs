//! Calling wgpu so that every failure becomes a value.
//!
//! wgpu panics on an error that no scope catches. It reports nothing at all on a lost device, except to
//! a callback that is the user's to set; there, the device itself has to be asked.
//!
//! A poll or a submission runs the user's callbacks, so the calls that the pool makes under a lock do neither.

use super::WORD;
use crate::backend::BackendError;
use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        atomic::AtomicBool,
        mpsc::{self, RecvTimeoutError},
    },
    time::Duration,
};
use wgpu::{
    BindGroup, BindGroupLayout, BufferBinding, BufferUsages, ErrorFilter, PollError, PollType,
    SubmissionIndex,
};

/// A device and its queue.
pub(crate) struct Gpu {
    pub device: wgpu::Device,
    pub limits: wgpu::Limits,
    /// Whether a chunk has been destroyed since the last wait, so that wgpu may still have its memory.
    pub(super) has_destroyed: AtomicBool,
    queue: wgpu::Queue,
}

/// The error for a lost device, for which wgpu has no code.
const fn lost(call: &'static str) -> BackendError {
    BackendError::Lost { call, code: 0 }
}

impl Gpu {
    pub(super) fn new(device: &wgpu::Device, queue: &wgpu::Queue) -> Self {
        let has_destroyed = AtomicBool::new(false);
        Self {
            device: device.clone(),
            limits: device.limits(),
            has_destroyed,
            queue: queue.clone(),
        }
    }

    /// Runs `work`, and catches its errors and panics.
    pub fn guard<T>(
        &self,
        call: &'static str,
        work: impl FnOnce() -> T,
    ) -> Result<T, BackendError> {
        self.catch(work).map_err(|error| self.unless_lost(call, error))
    }

    pub(super) fn catch<T>(&self, work: impl FnOnce() -> T) -> Result<T, BackendError> {
        let scoped = || {
            // Scopes belong to the thread, and must close in the reverse order.
            let internal = self.device.push_error_scope(ErrorFilter::Internal);
            let validation = self.device.push_error_scope(ErrorFilter::Validation);
            let memory = self.device.push_error_scope(ErrorFilter::OutOfMemory);
            let value = work();
            let errors = [memory, validation, internal].map(|it| pollster::block_on(it.pop()));
            match errors.into_iter().flatten().next() {
                None => Ok(value),
                Some(wgpu::Error::OutOfMemory { .. }) => Err(BackendError::OutOfMemory),
                Some(error) => Err(BackendError::Other(error.to_string().trim_end().into())),
            }
        };
        catch_unwind(AssertUnwindSafe(scoped))
            .unwrap_or_else(|_| Err(BackendError::Other("wgpu or a callback panicked".into())))
    }

    /// On a lost device any other error is only a symptom.
    pub(super) fn unless_lost(&self, call: &'static str, error: BackendError) -> BackendError {
        self.check_alive(call).err().unwrap_or(error)
    }

    pub(super) fn check_alive(&self, call: &'static str) -> Result<(), BackendError> {
        let is_alive = self.device.as_core().is_none_or(|device| device.is_valid());
        is_alive.then_some(()).ok_or(lost(call))
    }

    pub fn create_buffer(
        &self,
        label: &str,
        size: u64,
        usage: BufferUsages,
    ) -> Result<wgpu::Buffer, BackendError> {
        let mapped_at_creation = usage.contains(BufferUsages::MAP_WRITE);
        let descriptor =
            wgpu::BufferDescriptor { label: Some(label), size, usage, mapped_at_creation };
        self.guard("Device::create_buffer", || self.device.create_buffer(&descriptor))
    }

    /// A buffer to copy from, with `bytes` after `lead` others. `Queue::write_buffer` would lose the
    /// device where this runs out of memory.
    pub(super) fn upload(&self, lead: u64, bytes: &[u8]) -> Result<wgpu::Buffer, BackendError> {
        let size = (lead + bytes.len() as u64).next_multiple_of(WORD);
        let usage = BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC;
        let buffer = self.create_buffer("device-buddy upload", size, usage)?;
        let written = self.guard("Buffer::unmap", || {
            let within = lead as usize..lead as usize + bytes.len();
            let written = buffer
                .get_mapped_range_mut(..)
                .map(|mut all| all.slice(within).copy_from_slice(bytes));
            buffer.unmap();
            written
        })?;
        written.map(|()| buffer).map_err(|error| self.mapping_failed(error))
    }

    /// Binds the buffers as `@binding(0)`, `@binding(1)` and so on. The caller catches wgpu's errors.
    pub fn bind_group(
        &self,
        layout: &BindGroupLayout,
        bindings: &[BufferBinding<'_>],
    ) -> BindGroup {
        let entry = |(binding, range): (u32, &_)| wgpu::BindGroupEntry {
            binding,
            resource: wgpu::BindingResource::Buffer(BufferBinding::clone(range)),
        };
        let entries = &Vec::from_iter((0..).zip(bindings).map(entry));
        self.device.create_bind_group(&wgpu::BindGroupDescriptor { label: None, layout, entries })
    }

    pub fn encoder(&self) -> Result<wgpu::CommandEncoder, BackendError> {
        let descriptor = wgpu::CommandEncoderDescriptor { label: Some("device-buddy") };
        self.guard("Device::create_command_encoder", || {
            self.device.create_command_encoder(&descriptor)
        })
    }

    pub fn submit(
        &self,
        encoder: Option<wgpu::CommandEncoder>,
    ) -> Result<SubmissionIndex, BackendError> {
        let submit = || self.queue.submit(encoder.map(wgpu::CommandEncoder::finish));
        self.guard("Queue::submit", submit)?.ok_or(lost("Queue::submit"))
    }

    pub(super) fn is_idle(&self) -> Result<bool, BackendError> {
        let status = self.guard("Device::poll", || self.device.poll(PollType::Poll))?;
        Ok(status.is_ok_and(|status| status.is_queue_empty()))
    }

    pub(super) fn has_ended(&self, submission: &SubmissionIndex) -> Result<bool, BackendError> {
        self.poll(submission, Some(Duration::ZERO))
    }

    pub(super) fn wait(&self, submission: &SubmissionIndex) -> Result<(), BackendError> {
        while !self.poll(submission, None)? {}
        Ok(())
    }

    fn poll(&self, end: &SubmissionIndex, timeout: Option<Duration>) -> Result<bool, BackendError> {
        let wait = PollType::Wait { submission_index: Some(end.clone()), timeout };
        match self.guard("Device::poll", || self.device.poll(wait))? {
            Ok(status) => Ok(status.wait_finished()),
            Err(PollError::Timeout) => Ok(false),
            Err(error) => Err(BackendError::Other(error.to_string().into())),
        }
    }

    pub(super) fn map(
        &self,
        buffer: &wgpu::Buffer,
        last_use: &wgpu::SubmissionIndex,
    ) -> Result<(), BackendError> {
        let (sender, receiver) = mpsc::channel();
        self.guard("Buffer::map_async", || {
            buffer.map_async(wgpu::MapMode::Read, .., move |mapped| _ = sender.send(mapped));
        })?;
        loop {
            self.wait(last_use)?;
            // Another thread's poll may have taken the callback, and not have called it yet.
            match receiver.recv_timeout(Duration::from_millis(1)) {
                Ok(mapped) => return mapped.map_err(|error| self.mapping_failed(error)),
                Err(RecvTimeoutError::Timeout) => _ = self.submit(None)?,
                Err(error) => return Err(self.mapping_failed(error)),
            }
        }
    }

    pub(super) fn mapping_failed(&self, error: impl std::error::Error) -> BackendError {
        self.unless_lost("Buffer::map_async", BackendError::Other(error.to_string().into()))
    }
}
