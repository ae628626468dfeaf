//! What the property tests of all parsers share. `UBDIAG_SOAK` makes them long, and `UBDIAG_SEED` chooses other cases.

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

pub fn config() -> ProptestConfig {
    let seed = std::env::var("UBDIAG_SEED").map_or(1, |seed| seed.parse().expect("UBDIAG_SEED is a number"));
    let cases = if std::env::var_os("UBDIAG_SOAK").is_some() { 1_000_000 } else { 3000 };
    ProptestConfig { rng_seed: RngSeed::Fixed(seed), cases, failure_persistence: None, ..Default::default() }
}

/// A few edits: each replaces up to two bytes by up to nine others, which may be those of a huge length.
#[derive(Debug)]
pub struct Damage(Vec<(Index, usize, Vec<u8>)>);

pub fn damage() -> impl Strategy<Value = Damage> {
    let byte = prop_oneof![any::<u8>(), 0..4_u8, 0xfb..=0xff_u8];
    let bytes = prop_oneof![3 => prop::collection::vec(byte.clone(), 1), 1 => prop::collection::vec(byte, 0..10)];
    prop::collection::vec((any::<Index>(), prop_oneof![3 => Just(1), 1 => 0..3_usize], bytes), 1..4).prop_map(Damage)
}

impl Damage {
    pub fn apply(&self, intact: &[u8]) -> Vec<u8> {
        let mut bytes = intact.to_vec();
        for (at, length, others) in &self.0 {
            let at = at.index(bytes.len() + 1);
            bytes.splice(at..(at + length).min(bytes.len()), others.iter().copied());
        }
        bytes
    }
}
