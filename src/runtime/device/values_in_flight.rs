//! Where the values of runs lie, so that they can be told from the memory of networks.

use crate::sync::Mutex;
use std::{collections::BTreeSet, ops::Range, sync::Arc};

#[derive(Default)]
pub struct ValuesInFlight(Mutex<BTreeSet<usize>>);

/// Lists one value until it is dropped.
pub struct Listed(Arc<ValuesInFlight>, usize);

impl ValuesInFlight {
    pub fn list(self: &Arc<Self>, address: usize) -> Listed {
        self.0.lock().insert(address);
        Listed(Arc::clone(self), address)
    }

    /// Tells whether a block has none of the present values.
    pub fn others(&self) -> impl Fn(Range<usize>) -> bool + use<> {
        let addresses = self.0.lock().clone();
        move |block| addresses.range(block).next().is_none()
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        self.0.0.lock().remove(&self.1);
    }
}
