//! Values that are shared by key, and last while someone uses them.

use std::collections::HashMap;
use std::convert::Infallible;
use std::hash::Hash;
use std::sync::{Arc, Mutex, Weak};

use crate::lock;

pub struct InUse<K, V>(Mutex<HashMap<K, Weak<V>>>);

impl<K, V> Default for InUse<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash, V> InUse<K, V> {
    pub fn get(&self, key: &K) -> Option<Arc<V>> {
        lock(&self.0).get(key)?.upgrade()
    }

    pub fn get_or(&self, key: K, make: impl FnOnce() -> Arc<V>) -> Arc<V> {
        let Ok(value) = self.get_or_try(key, || Ok::<_, Infallible>(make()));
        value
    }

    pub fn get_or_try<E>(&self, key: K, make: impl FnOnce() -> Result<Arc<V>, E>) -> Result<Arc<V>, E> {
        if let Some(value) = self.get(&key) {
            return Ok(value);
        }
        // Unlocked, because it may wait for the store. If two make the same, the first wins.
        let made = make()?;
        let mut values = lock(&self.0);
        let value = values.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| made.clone());
        // Dead entries go only when the map would have to grow, so that most insertions do not scan it.
        if values.len() == values.capacity() {
            values.retain(|_, value| value.strong_count() > 0);
        }
        values.insert(key, Arc::downgrade(&value));
        Ok(value)
    }
}
