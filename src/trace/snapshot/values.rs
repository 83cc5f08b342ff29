//! The values of a pickle or of JSON. Containers are named by number, so they can be shared or circular, and
//! dropping them takes no recursion.

/// Eight bytes, since a snapshot has dozens for each event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Value {
    /// None, a float, or an integer that is negative or past 64 bits. Truth values are 0 and 1.
    Other,
    Small(u32),
    Large(u32),
    Text(u32),
    /// A list or a tuple.
    List(u32),
    Dict(u32),
}

pub struct Container {
    /// In a dict, keys and values take turns.
    pub items: Vec<Value>,
    pub depth: u32,
}

#[derive(Default)]
pub struct Values {
    pub numbers: Vec<u64>,
    pub texts: Vec<Box<str>>,
    pub containers: Vec<Container>,
}

impl Values {
    pub fn number(&self, value: Value) -> Option<u64> {
        match value {
            Value::Small(number) => Some(number.into()),
            Value::Large(at) => Some(self.numbers[at as usize]),
            _ => None,
        }
    }

    pub fn text(&self, value: Value) -> Option<&str> {
        let Value::Text(at) = value else { return None };
        Some(&self.texts[at as usize])
    }

    pub fn number_at(&self, dict: Value, key: &str) -> Option<u64> {
        self.number(self.get(dict, key))
    }

    pub fn text_at(&self, dict: Value, key: &str) -> Option<&str> {
        self.text(self.get(dict, key))
    }

    pub fn list_at(&self, dict: Value, key: &str) -> &[Value] {
        self.list(self.get(dict, key))
    }

    /// Empty if it is no list.
    pub fn list(&self, value: Value) -> &[Value] {
        let Value::List(at) = value else { return &[] };
        &self.containers[at as usize].items
    }

    /// `Other` if it is no dict, or has no such key.
    pub fn get(&self, dict: Value, key: &str) -> Value {
        /// More than any record has. It keeps a shared dict from costing its size at each use.
        const KEYS: usize = 64;
        let Value::Dict(at) = dict else { return Value::Other };
        let mut pairs = self.containers[at as usize].items.chunks_exact(2).take(KEYS);
        pairs.find(|pair| self.text(pair[0]) == Some(key)).map_or(Value::Other, |pair| pair[1])
    }
}
