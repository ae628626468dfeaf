use proptest::prelude::*;

use super::*;
use crate::batch::{Part, Row};
use crate::codec::{self, CodecError, Limit};
use crate::report::{GroupBy, Selection};
use crate::summary::Stats;

fn batch() -> Upstream {
    let part = Part { names: [1, 2, 3, 4, 5, 6, 7, 8], pid: 300, rows: vec![Row::new(2, &Stats::of([5, 5, 11]))] };
    let parts = vec![part];
    Upstream::Batch(Batch { incarnation: 9, sequence: 4, second: 1_800_000_000, parts, ..Batch::default() })
}

fn framed(message: &impl Serialize) -> String {
    let mut bytes = Vec::new();
    codec::frame_into(message, &mut bytes);
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// If this fails, the protocol has changed: raise `codec::VERSION`.
#[test]
fn golden_bytes() {
    let hello = Hello::Agent {
        name: "n1".into(),
        labels: [("k".into(), "v".into())].into(),
        version: "1".into(),
        aliases: Vec::new(),
    };
    assert_eq!(framed(&hello), "0c0000000300 01 026e31 01016b0176 0131 00".replace(' ', ""));
    let expected = "220000000300 02 09 04 fc00d2496b 00 00 00 01 0102030405060708 fb2c01 01 08 00 15 06025000015806";
    assert_eq!(framed(&batch()), expected.replace(' ', ""));
    let query = PointsQuery { scope: Scope::last(300), selection: Selection::default(), by: GroupBy::Node };
    assert_eq!(framed(&Request::Points(query)), "0e0000000300 00 00fb2c01 0000 00 00 00000000 01".replace(' ', ""));
    assert_eq!(framed(&Answer::Err("no".into())), "04000000030001026e6f");
}

#[test]
fn frames_of_another_version_or_over_the_limit_are_refused_by_their_header() {
    assert!(matches!(codec::body_length([1, 0, 0, 0, 1, 0], Limit::Request), Err(CodecError::Version(1))));
    assert!(matches!(codec::body_length([1, 0, 1, 0, 3, 0], Limit::Request), Err(CodecError::Oversized { .. })));
}

#[test]
fn a_claimed_length_is_not_believed() {
    let terabyte_name = [1, 0xfd, 0, 0, 0, 0, 0, 1, 0, 0];
    assert!(codec::decode::<Hello>(&terabyte_name).unwrap_err().to_string().contains("LimitExceeded"));
}

proptest! {
    #![proptest_config(crate::fuzzing::config())]

    #[test]
    fn a_damaged_message_is_an_error_or_another_message(damage in crate::fuzzing::damage(), cut: prop::sample::Index) {
        let bytes = codec::encode(&batch());
        prop_assert!(codec::decode::<Upstream>(&bytes[..cut.index(bytes.len())]).is_err());
        let damaged = damage.apply(&bytes);
        if let Ok(message) = codec::decode::<Upstream>(&damaged) {
            prop_assert_eq!(codec::decode::<Upstream>(&codec::encode(&message)).unwrap(), message);
        }
    }

    #[test]
    fn a_damaged_frame_header_never_admits_more_than_the_limit(damage in crate::fuzzing::damage()) {
        let mut frame = Vec::new();
        codec::frame_into(&Request::Status, &mut frame);
        let length = damage.apply(&frame).first_chunk().and_then(|&header| codec::body_length(header, Limit::Request).ok());
        prop_assert!(length.is_none_or(|length| length <= Limit::Request as usize));
    }
}
