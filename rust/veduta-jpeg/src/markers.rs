//! Marker codes, and the fields of their segments (T.81, B.1).

use std::ops::RangeInclusive;

pub const BASELINE_FRAME: u8 = 0xC0;
pub const PROGRESSIVE_FRAME: u8 = 0xC2;
pub const HUFFMAN_TABLES: u8 = 0xC4;
pub const RESTARTS: RangeInclusive<u8> = 0xD0..=0xD7;
pub const START_OF_IMAGE: u8 = 0xD8;
pub const END_OF_IMAGE: u8 = 0xD9;
pub const START_OF_SCAN: u8 = 0xDA;
pub const QUANTISATION_TABLES: u8 = 0xDB;
pub const RESTART_INTERVAL: u8 = 0xDD;
pub const ADOBE: u8 = 0xEE;
pub const COMMENT: u8 = 0xFE;

/// The number of bytes tested without a branch, so that the compiler can vectorise the test.
const CHUNK_LENGTH: usize = 128;

/// Returns the offset and code of the first marker in `file` at or after `start`.
pub fn find_marker(file: &[u8], mut start: usize) -> Option<(usize, u8)> {
    let is_marker = |prefix: u8, code: u8| (prefix == 0xFF) & (code != 0) & (code != 0xFF);
    // Searching for 0xFF alone would stop at every stuffed byte, one in about 200.
    while let Some(chunk) = file.get(start..)?.first_chunk::<{ CHUNK_LENGTH + 1 }>() {
        if (0..CHUNK_LENGTH).fold(false, |any, i| any | is_marker(chunk[i], chunk[i + 1])) {
            break;
        }
        start += CHUNK_LENGTH;
    }
    let mut pairs = file[start..].windows(2);
    let offset = start + pairs.position(|pair| is_marker(pair[0], pair[1]))?;
    Some((offset, file[offset + 1]))
}

/// Reads the big-endian 16-bit integer at `offset`.
pub fn read_u16(bytes: &[u8], offset: usize) -> Option<usize> {
    Some(u16::from_be_bytes(*bytes.get(offset..)?.first_chunk()?).into())
}

/// Returns the high and the low four bits of `byte`.
pub fn split_nibbles(byte: u8) -> [usize; 2] {
    [byte >> 4, byte & 15].map(usize::from)
}
