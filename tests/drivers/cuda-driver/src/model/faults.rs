//! Call counting and injected failures.

use std::collections::{BTreeMap, HashMap};

use crate::status::Code;

#[derive(Default)]
pub struct Faults {
    calls: u64,
    calls_by_name: HashMap<&'static str, u64>,
    by_position: BTreeMap<u64, Code>,
    by_name: Vec<(String, Code)>,
    always: Option<Code>,
}

impl Faults {
    pub fn admit(&mut self, call: &'static str) -> Result<(), Code> {
        self.calls += 1;
        *self.calls_by_name.entry(call).or_default() += 1;
        let fault = self.by_position.remove(&self.calls).or_else(|| {
            let index = self.by_name.iter().position(|(name, _)| name == call)?;
            Some(self.by_name.remove(index).1)
        });
        fault.or(self.always).map_or(Ok(()), Err)
    }

    pub fn calls(&self) -> u64 {
        self.calls
    }

    pub fn calls_to(&self, name: &str) -> u64 {
        self.calls_by_name.get(name).copied().unwrap_or(0)
    }

    pub fn fail_call(&mut self, from_now: u64, code: Code) {
        self.by_position.insert(self.calls.saturating_add(from_now), code);
    }

    pub fn fail_next(&mut self, name: &str, code: Code) {
        self.by_name.push((name.to_owned(), code));
    }

    pub fn fail_all(&mut self, code: Code) {
        self.always = Some(code);
    }

    pub fn clear(&mut self) {
        self.by_position.clear();
        self.by_name.clear();
        self.always = None;
    }
}
