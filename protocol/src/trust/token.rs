use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde::{Deserialize, Serialize};

use super::{Digest, Members, Role, digest};
use crate::codec;

const PREFIX: &str = "ubd1_";

/// Proves that its bearer was given a token. Coordinators keep only its digest.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Secret([u8; 16]);

impl Secret {
    pub fn random() -> Self {
        Self(ring::rand::generate(&ring::rand::SystemRandom::new()).expect("the kernel supplies randomness").expose())
    }

    pub fn digest(&self) -> Digest {
        digest(&self.0)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("Secret(..)")
    }
}

/// All that is needed to join: where the coordinators are, how to know them, and the right to ask.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Token {
    pub role: Role,
    pub members: Members,
    pub secret: Secret,
}

impl Token {
    /// Not `Display`, so that a token cannot slip into a log.
    pub fn reveal(&self) -> String {
        let mut bytes = codec::encode(self);
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        format!("{PREFIX}{}", URL_SAFE_NO_PAD.encode(bytes))
    }
}

impl FromStr for Token {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const DAMAGED: &str = "the join token is damaged or incomplete; copy it again, whole";
        let text: String = text.split_whitespace().collect();
        let encoded =
            text.strip_prefix(PREFIX).ok_or("this is not a join token; get one with 'ubdiag cluster token'")?;
        let bytes = URL_SAFE_NO_PAD.decode(encoded).map_err(|_| DAMAGED)?;
        let intact = bytes.split_last_chunk().filter(|(body, sum)| crc32fast::hash(body).to_le_bytes() == **sum);
        codec::decode(intact.ok_or(DAMAGED)?.0).map_err(|_| DAMAGED)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_survives_line_wrapping_and_no_other_change() {
        let members = Members { revision: 1, addresses: vec!["a:7420".into()], authorities: vec![[7; 32]] };
        let token = Token { role: Role::Agent, members, secret: Secret::random() };
        let text = token.reveal();
        assert_eq!(format!(" {}\r\n{}\n", &text[..40], &text[40..]).parse(), Ok(token));
        for at in 0..text.len() {
            let other = if &text[at..=at] == "A" { "B" } else { "A" };
            assert!(format!("{}{other}{}", &text[..at], &text[at + 1..]).parse::<Token>().is_err());
            assert!(text[..at].parse::<Token>().is_err());
        }
    }

    proptest::proptest! {
        #![proptest_config(crate::fuzzing::config())]

        /// With a checksum that fits, so that the damage reaches the decoder.
        #[test]
        fn a_forged_token_is_refused_or_is_a_token(damage in crate::fuzzing::damage()) {
            let members = Members { revision: 1, addresses: vec!["a:7420".into()], authorities: vec![[7; 32]] };
            let mut bytes = damage.apply(&codec::encode(&Token { role: Role::Agent, members, secret: Secret([1; 16]) }));
            bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
            if let Ok(token) = format!("{PREFIX}{}", URL_SAFE_NO_PAD.encode(bytes)).parse::<Token>() {
                assert_eq!(token.reveal().parse(), Ok(token));
            }
        }
    }
}
