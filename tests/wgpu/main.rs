//! The wgpu backend on a real adapter: hardware if there is any, or else Mesa's software Vulkan.

#![cfg(feature = "wgpu")]
#[macro_use]
mod rig;
mod access;
mod adapter;

mod bytes;
mod callbacks;
mod chains;
mod chunks;
#[cfg(feature = "cli")]
mod cli;
mod failures;
mod pool;
mod rules;
mod scopes;
mod staging;
mod workspaces;
