//! A KV cache for many conversations under one limit. Each grows in place, a token at a time; when
//! memory runs out, the least recently used is evicted, and is computed anew if it comes back:
//! `cargo run --example kv_cache`.

use device_buddy::{Error, Growable, Pool, Reason, backend::Host};
use std::collections::VecDeque;

const LIMIT: usize = 32 << 20;
/// The keys and values of one token.
const WIDTH: usize = 1024;
const CONTEXT: usize = 4096;

/// Stands for the model.
fn keys_and_values(conversation: usize, token: usize) -> [f32; WIDTH] {
    [(conversation * CONTEXT + token) as f32; WIDTH]
}

struct Cache {
    pool: Pool,
    /// The least recently used first.
    idle: VecDeque<(usize, Growable<f32>)>,
    evictions: usize,
}

impl Cache {
    /// Brings a conversation up to `tokens`, and returns its rows.
    fn extend(&mut self, conversation: usize, tokens: usize) -> Result<&[f32], Error> {
        let place = self.idle.iter().position(|(id, _)| *id == conversation);
        let mut rows = match place.and_then(|place| self.idle.remove(place)) {
            Some((_, rows)) => rows,
            None => self.pool.alloc_growable(CONTEXT * WIDTH)?, // addresses, and no memory yet
        };
        let address = rows.address();
        for token in rows.len() / WIDTH..tokens {
            let row = keys_and_values(conversation, token);
            while let Err(error) = rows.extend_from_slice(&row) {
                match error {
                    Error::OutOfMemory(_) if self.idle.pop_front().is_some() => self.evictions += 1,
                    error => return Err(error),
                }
            }
        }
        assert_eq!(rows.address(), address, "growing moves nothing");
        self.idle.push_back((conversation, rows));
        Ok(&self.idle[self.idle.len() - 1].1)
    }
}

fn main() -> Result<(), Error> {
    let pool = Pool::builder(Host::new()).limit(LIMIT).build()?;
    let _weights = pool.labelled("weights").alloc_zeroed::<f32>(2 << 20)?;
    let mut cache = Cache { pool: pool.labelled("kv cache"), idle: VecDeque::new(), evictions: 0 };

    let mut lengths = [0; 6];
    for conversation in [0, 1, 2, 0, 3, 0, 4, 1, 5, 0, 2, 3, 0, 4, 5, 1] {
        lengths[conversation] += 600;
        let rows = cache.extend(conversation, lengths[conversation])?;
        assert_eq!(rows.len(), lengths[conversation] * WIDTH);
        for (token, row) in rows.chunks(WIDTH).enumerate() {
            assert_eq!(row, keys_and_values(conversation, token));
        }
    }
    let peak = pool.stats().peak_reserved_bytes;
    assert!(cache.evictions > 0 && peak <= LIMIT);
    println!("{} evictions kept the pool to {peak} bytes\n{}", cache.evictions, pool.leak_report());

    // With nothing left to evict, the error says who holds the memory.
    cache.idle.clear();
    let _adapter = pool.labelled("adapter").alloc_zeroed::<f32>(4 << 20)?;
    let Err(Error::OutOfMemory(report)) = cache.extend(0, CONTEXT) else {
        panic!("a whole context cannot fit");
    };
    println!("{report}");
    assert_eq!(report.reason, Reason::Full);
    Ok(())
}
