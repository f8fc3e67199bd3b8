//! The key that guards the control connection to one agent.

use anyhow::Result;
use engine::protocol::greeting::Token;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Secret(#[serde(with = "hex")] [u8; 32]);

impl Secret {
    pub fn random() -> Result<Self> {
        let mut secret = Self::default();
        getrandom::fill(&mut secret.0)?;
        Ok(secret)
    }

    pub fn token(&self) -> Token {
        Token::new(&self.0)
    }
}
