use ubdiag_protocol::batch::{Part, Row};
use ubdiag_protocol::summary::Stats;

use super::*;

fn sealed(sequence: u64) -> Sealed {
    let names = NameSet { program: "p".into(), points: vec![["M", "P", ""].map(String::from)] };
    let part =
        Part { names: names.id(), pid: 1, rows: vec![Row::new(0, &Stats::of((0..100).map(|n| n * 997 + sequence)))] };
    Sealed {
        batch: Batch { incarnation: 5, sequence, second: 100 + sequence, parts: vec![part], ..Batch::default() },
        names: vec![Arc::new(names)],
        origins: Origins { parts: vec![((0, 1), 0)], losses: vec![((0, 1), 2)] },
    }
}

/// Returns the ledgers after the last batch.
fn fill(directory: &Path, cap_bytes: u64, batches: u64) -> Ledgers {
    let (mut spool, mut ledgers) = (Spool::open(directory, cap_bytes).unwrap().0, Ledgers::default());
    for sealed in (0..batches).map(sealed) {
        if spool.wants_new_file() {
            spool.begin_file(&ledgers, None, None).unwrap();
        }
        spool.append(&sealed).unwrap();
        ledgers.replay(&sealed.batch.parts, &sealed.origins);
    }
    ledgers
}

fn missing(spool: &Spool, mut held: Receipts) -> Vec<u64> {
    let backlog = spool.backlog();
    let mut found: Vec<_> =
        std::iter::from_fn(|| backlog.take_missing(&mut held)).flatten().map(|sealed| sealed.batch.sequence).collect();
    found.sort();
    found
}

#[test]
fn the_cap_pushes_out_old_batches_and_the_ledgers_stay_whole() {
    let directory = tempfile::tempdir().unwrap();
    let ledgers = fill(directory.path(), 64 << 10, 1000);
    let (spool, recovered) = Spool::open(directory.path(), 64 << 10).unwrap();
    assert_eq!((recovered.ledgers, recovered.last_second), (Some(ledgers), Some(1099)));
    assert!(spool.backlog.files().values().map(|entry| entry.bytes).sum::<u64>() <= 64 << 10);
    let kept = missing(&spool, Receipts::default());
    assert!(kept.len() > 200 && kept == Vec::from_iter(1000 - kept.len() as u64..1000));
    assert_eq!(missing(&spool, vec![(5, 0..900), (5, 902..999)].into()), [900, 901, 999]);
}

#[test]
fn a_kill_at_any_byte_of_a_write_keeps_the_batches_before_it() {
    let directory = tempfile::tempdir().unwrap();
    fill(directory.path(), 1 << 20, 3);
    let path = directory.path().join("0000000000.batches");
    let whole = std::fs::read(&path).unwrap();
    let mut counts = Vec::new();
    for length in 0..=whole.len() {
        std::fs::write(&path, &whole[..length]).unwrap();
        let (spool, recovered) = Spool::open(directory.path(), 1 << 20).unwrap();
        let mut expected = Ledgers::default();
        let kept = missing(&spool, Receipts::default());
        kept.iter()
            .map(|&sequence| sealed(sequence))
            .for_each(|sealed| expected.replay(&sealed.batch.parts, &sealed.origins));
        assert_eq!(recovered.ledgers, Some(expected));
        counts.push(kept.len());
    }
    counts.dedup();
    assert_eq!(counts, [0, 1, 2, 3]);
}

#[test]
fn damage_to_any_byte_is_noticed_so_that_no_call_is_reported_twice() {
    let directory = tempfile::tempdir().unwrap();
    fill(directory.path(), 1 << 20, 3);
    let path = directory.path().join("0000000000.batches");
    let whole = std::fs::read(&path).unwrap();
    for at in 0..whole.len() {
        let mut bytes = whole.clone();
        bytes[at] ^= 0x10;
        std::fs::write(&path, bytes).unwrap();
        assert!(Spool::open(directory.path(), 1 << 20).unwrap().1.ledgers.is_none(), "byte {at}");
    }
}

proptest::proptest! {
    #![proptest_config(ubdiag_protocol::fuzzing::config())]

    #[test]
    fn a_damaged_file_gives_only_batches_that_were_written(damage in ubdiag_protocol::fuzzing::damage()) {
        static FILE: std::sync::LazyLock<(Vec<Batch>, Vec<u8>)> = std::sync::LazyLock::new(|| {
            let (written, mut names) = ([0, 1, 2].map(sealed), Default::default());
            let records = written.iter().map(|sealed| file::encode(sealed, &mut names, sealed.batch.sequence == 0));
            let bytes = records.flatten().collect();
            (written.map(|sealed| sealed.batch).into(), bytes)
        });
        let read = Vec::from_iter(file::read(&damage.apply(&FILE.1)).0.into_iter().map(|sealed| sealed.batch));
        assert!(FILE.0.starts_with(&read));
    }
}
