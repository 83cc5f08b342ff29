//! Pooled GPU and host buffers.
