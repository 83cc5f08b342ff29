//! What only the inside of a pool can show.

use crate::{Pool, backend::Sim};
use std::{sync::mpsc, thread, time::Duration};

/// Only turns a deadlock into a failure; a passing test never waits it out.
const PATIENCE: Duration = Duration::from_secs(60);

#[test]
fn a_repeated_small_size_takes_no_shared_lock() {
    let pool = &Pool::builder(Sim::new()).build().unwrap();
    let ((start, started), (finish, finished)) = (mpsc::channel(), mpsc::channel());
    thread::scope(|scope| {
        scope.spawn(move || {
            for () in started {
                drop([1, 1000, 1000, 64 << 10].map(|size| pool.alloc_bytes(size).unwrap()));
                finish.send(()).unwrap();
            }
        });
        let start = start;
        let cycle = || start.send(()).map(|()| finished.recv_timeout(PATIENCE));
        assert_eq!(cycle(), Ok(Ok(())));
        let _locks = (pool.core().growth.lock(), pool.core().state.lock());
        assert_eq!(cycle(), Ok(Ok(())));
    });
}
