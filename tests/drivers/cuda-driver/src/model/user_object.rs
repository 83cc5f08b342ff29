//! User objects, which graphs, their executable forms and their launches keep alive.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use super::timeline::Clock;
use super::{Driver, next_serial};
use crate::status::{Code, Outcome, misuse, require};

/// `CU_USER_OBJECT_NO_DESTRUCTOR_SYNC`, and `CU_GRAPH_USER_OBJECT_MOVE`.
const NO_DESTRUCTOR_SYNC: u32 = 1;
const MOVE: u32 = 1;

pub type Destructor = Box<dyn FnOnce() + Send + Sync>;

/// Its destructor becomes due with its last reference.
pub struct UserObject(Option<Destructor>, Sender<Destructor>);

impl Drop for UserObject {
    fn drop(&mut self) {
        _ = self.0.take().map(|destructor| self.1.send(destructor));
    }
}

pub type References = Vec<Arc<UserObject>>;

pub struct UserObjects {
    /// The references that the caller holds.
    pub(super) owned: BTreeMap<usize, References>,
    /// By the handle of a graph, of an executable one, or of a capture's graph.
    pub(super) retained: BTreeMap<usize, References>,
    /// Each with its executable graph and its end.
    launches: Vec<(usize, Clock, References)>,
    due: (Sender<Destructor>, Receiver<Destructor>),
}

impl Default for UserObjects {
    fn default() -> Self {
        let (owned, retained, launches) = Default::default();
        Self { owned, retained, launches, due: channel() }
    }
}

impl UserObjects {
    pub(super) fn share(&mut self, from: usize, to: usize) {
        if let Some(references) = self.retained.get(&from).cloned() {
            self.retained.insert(to, references);
        }
    }

    pub(super) fn note_launch(&mut self, executable: usize, end: &Clock) {
        if let Some(references) = self.retained.get(&executable) {
            self.launches.push((executable, end.clone(), references.clone()));
        }
    }

    fn take_owned(&mut self, object: usize, count: u32) -> Outcome<References> {
        let owned =
            self.owned.get_mut(&object).filter(|it| (1..=it.len()).contains(&(count as usize)));
        let what = format!("the caller has no {count} references to user object {object:#x}");
        let owned = owned.ok_or_else(|| misuse(Code::INVALID_VALUE, what))?;
        let taken = owned.split_off(owned.len() - count as usize);
        self.owned.retain(|_, references| !references.is_empty());
        Ok(taken)
    }
}

impl Driver {
    pub fn create_user_object(
        &mut self,
        destructor: Destructor,
        count: u32,
        flags: u32,
    ) -> Outcome<usize> {
        require!(
            flags == NO_DESTRUCTOR_SYNC && count > 0,
            "the flags must be 1, and the count positive"
        );
        let object = Arc::new(UserObject(Some(destructor), self.user_objects.due.0.clone()));
        let handle = next_serial();
        self.user_objects.owned.insert(handle, vec![object; count as usize]);
        Ok(handle)
    }

    pub fn release_user_object(&mut self, object: usize, count: u32) -> Outcome {
        self.user_objects.take_owned(object, count).map(drop)
    }

    pub fn retain_in_graph(
        &mut self,
        graph: usize,
        object: usize,
        count: u32,
        flags: u32,
    ) -> Outcome {
        require!(flags == MOVE, "the stand-in only moves references to a graph");
        let is_live = self.graphs.contains_key(&graph) || self.captures.contains_key(&graph);
        require!(is_live, "{graph:#x} is not a live graph");
        let references = self.user_objects.take_owned(object, count)?;
        self.user_objects.retained.entry(graph).or_default().extend(references);
        Ok(())
    }

    /// The destructors to run now. A destructor tells the host that the launches before it have ended.
    pub fn due_destructors(&mut self) -> Vec<Destructor> {
        let Self { user_objects: objects, timeline, graphs, captures, executables, .. } = self;
        objects.retained.retain(|owner, _| {
            graphs.contains_key(owner)
                || captures.contains_key(owner)
                || executables.contains_key(owner)
        });
        objects.launches.retain(|(executable, end, _)| {
            match executables.contains_key(executable) {
                true => timeline.unfinished(end).is_some(),
                false => !timeline.poll(end),
            }
        });
        objects.due.1.try_iter().collect()
    }
}
