//! Why a backend call failed.

use std::fmt;

/// Why a backend call failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BackendError {
    /// There is not that much memory. The pool then asks for less, and returns idle memory. A backend
    /// that cannot tell says this for a lack of addresses too.
    #[error("the backend is out of memory")]
    OutOfMemory,
    /// Something other than memory has run out. The pool treats this as it does
    /// [`OutOfMemory`](Self::OutOfMemory), and names the resource in its report.
    #[error("the process is out of {0}")]
    Exhausted(Resource),
    /// The device's driver is not installed, or is too old.
    #[error("no usable driver: {0}")]
    NoDriver(&'static str),
    /// The driver has no device with this number.
    #[error("there is no device {0}")]
    NoDevice(usize),
    /// The backend or the device cannot do this.
    #[error("not supported: {0}")]
    Unsupported(&'static str),
    /// The call would break a graph capture. It has had no effect, and works again once the capture has
    /// ended.
    #[error("this cannot be done while a graph is being captured")]
    Capturing,
    /// A call to the driver or the operating system failed.
    #[error("{call} failed with code {code}")]
    Call {
        /// The function that was called.
        call: &'static str,
        /// What it returned, such as a `CUresult` or an `errno`.
        code: i32,
    },
    /// The device's context is lost for good, as after a kernel's illegal access. This poisons the pool.
    #[error("{call} failed with code {code}, and the device is lost")]
    Lost {
        /// The call that met the failure, which earlier work may have caused.
        call: &'static str,
        /// What it returned.
        code: i32,
    },
    /// Any other failure, in a backend's own words.
    #[error("{0}")]
    Other(Box<str>),
}

/// What a process needs besides memory in order to allocate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Resource {
    /// Virtual addresses, which `ulimit -v` limits.
    Addresses,
    /// Memory mappings, which Linux limits to `vm.max_map_count`.
    Mappings,
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Addresses => "addresses",
            Self::Mappings => "memory mappings",
        })
    }
}
