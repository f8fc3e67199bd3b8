//! The secrets of a run.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::protocol::greeting::Token;

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Secret(#[serde(with = "hex")] [u8; 32]);

impl Secret {
    pub fn random() -> Result<Self> {
        let mut secret = Self::default();
        getrandom::fill(&mut secret.0)?;
        Ok(secret)
    }

    /// Encrypts it with a one-time pad, or decrypts it again. A pad serves one secret only.
    pub fn padded(self, pad: &Secret) -> Self {
        Self(std::array::from_fn(|index| self.0[index] ^ pad.0[index]))
    }

    pub fn token(&self) -> Token {
        Token::new(&self.0)
    }
}
