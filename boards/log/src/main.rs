//! `board-log IMAGE < LOG` prints the defmt log of that image as text.
//!
//! It is a program apart from `xtask` because the decoder turns on features of `serde_json` that
//! would change the JSON of every crate in the host's workspace.

use std::io::{self, Read};
use std::{env, fs};

use anyhow::{Context, Result};
use defmt_decoder::{DecodeError, Table};

fn main() -> Result<()> {
    let image = env::args_os().nth(1).context("usage: board-log IMAGE < LOG")?;
    let image = fs::read(&image).with_context(|| format!("cannot read {}", image.display()))?;
    let table = Table::parse(&image)?.context("the image has no defmt table")?;
    let (mut decoder, mut bytes) = (table.new_stream_decoder(), [0; 4096]);
    loop {
        match decoder.decode() {
            Ok(frame) => println!("{}", frame.display_message()),
            Err(DecodeError::Malformed) => println!("(a damaged frame)"),
            Err(DecodeError::UnexpectedEof) => match io::stdin().read(&mut bytes)? {
                0 => return Ok(()),
                count => decoder.received(&bytes[..count]),
            },
        }
    }
}
