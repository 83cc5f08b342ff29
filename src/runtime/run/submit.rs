//! Accepting or refusing a run.

use super::{Canceller, Refused, Run, placement::Placement, refit::Refit, run_state::RunState};
use crate::runtime::{RuntimeError, State, signal::promise, submit_queue::SubmitQueue};
use std::{sync::Arc, time::Instant};

pub fn submit<C>(
    queue: &Arc<SubmitQueue>,
    mut state: State,
    context: C,
) -> Result<Run<C>, Refused<C>> {
    if let Err(error) = prepare(queue, &mut state) {
        return Err(Refused { error, context, state });
    }
    let mut refit = Refit::default();
    loop {
        let placement = match queue.enter().and_then(|it| Placement::new(&state, it, &refit)) {
            Ok(placement) => placement,
            Err(error) => return Err(Refused { error, context, state }),
        };
        let (promise, pending) = promise();
        let run = Arc::new(RunState::new(state, placement, promise));
        let error = match run.get_promises() {
            Ok(()) => match run.ending.accept(queue).and_then(|()| run.admit()) {
                Ok(()) => {
                    run.watch_deadline();
                    return Ok(Run::new(run.id, context, pending, Canceller(Arc::downgrade(&run))));
                }
                Err(error) => error,
            },
            Err((device, error)) => {
                state = run.refuse();
                match refit.move_off(device, error, &state, &run.replicas) {
                    Ok(()) => continue,
                    Err(error) => return Err(Refused { error, context, state }),
                }
            }
        };
        return Err(Refused { error, context, state: run.refuse() });
    }
}

fn prepare(queue: &Arc<SubmitQueue>, state: &mut State) -> Result<(), RuntimeError> {
    if !Arc::ptr_eq(queue, &state.layout().submit_queue) {
        return Err(RuntimeError::ForeignState);
    }
    if state.deadline().is_some_and(|deadline| deadline <= Instant::now()) {
        return Err(RuntimeError::DeadlinePassed);
    }
    state.clear_unwritten_inputs()
}
