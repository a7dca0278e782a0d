//! What a JPEG's markers show without decoding (T.81, annex B): its frame, whether every scan is
//! present, and where the entropy-coded data ends.
//!
//! Markers cannot show whether the last scan contains all of its blocks. A decoder can: it must
//! finish by [`Layout::end`], and not within [`Layout::suspected_padding`].

use std::ops::Range;

use memchr::memmem;

use crate::markers::{
    COMMENT, END_OF_IMAGE, RESTART_INTERVAL, RESTARTS, START_OF_IMAGE, START_OF_SCAN, find_marker,
    read_u16, split_nibbles,
};

/// The number of bytes by which a decoder's position may differ from the end of its data.
const READ_AHEAD: usize = 16;
/// Padding is a repeated pattern of up to this many bytes.
const MAX_PADDING_PERIOD: usize = 512;

/// The first image of a JPEG file. Thumbnails, later frames and trailing data are ignored.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Layout {
    /// The width and height in pixels.
    pub size: [usize; 2],
    /// The number of components in the frame.
    pub channel_count: usize,
    /// The sample precision.
    pub bits_per_sample: u8,
    /// Whether it has predicted samples instead of blocks, and so no reduced-size decoding.
    pub is_lossless: bool,
    /// Whether it uses arithmetic coding, whose data may validly end before the last block.
    pub is_arithmetic: bool,
    /// Whether it has a segment that can contain EXIF, XMP or an ICC profile.
    pub has_metadata: bool,
    /// Whether every coefficient has its last scan, and every scan its restart markers.
    pub has_every_scan: bool,
    /// The file offset at which the first scan's data ends.
    pub first_scan_end: usize,
    /// The file offset at which the last scan's data ends.
    pub end: usize,
    /// A decoder that finishes at these offsets has decoded padding as data. Usually empty.
    ///
    /// Repeating bytes before a marker are valid if all are needed (a flat area) or none is
    /// (padding). With no marker, the image is complete only if it ends where the data does.
    pub suspected_padding: Range<usize>,
}

/// Returns the layout of a JPEG `file`, or `None` if it has no frame header.
pub fn parse_layout(file: &[u8]) -> Option<Layout> {
    let without_trailer = strip_samsung_trailer(file);
    let file = without_trailer.unwrap_or(file);
    let mut layout = Layout::default();
    let (mut frame, mut restart_interval, mut completed_coefficients) = (None, 0, 0);
    let mut position = 0;
    while let Some((offset, marker)) = find_marker(file, position) {
        position = offset + 2;
        if marker == END_OF_IMAGE || (marker == START_OF_IMAGE && frame.is_some()) {
            break;
        } else if marker == START_OF_IMAGE || RESTARTS.contains(&marker) {
            continue;
        }
        let Some(length) = read_u16(file, position) else {
            break;
        };
        let Some(body) = file.get(position + 2..position + length.max(2)) else {
            break;
        };
        position += 2 + body.len();
        match marker {
            // The codes between these ranges are Huffman tables and arithmetic conditioning.
            0xC0..=0xC3 | 0xC5..=0xC7 | 0xC9..=0xCB | 0xCD..=0xCF if frame.is_none() => {
                frame = Some(Frame::parse(marker, body, &mut layout)?);
            }
            0xE1 | 0xE2 => layout.has_metadata = true,
            RESTART_INTERVAL => restart_interval = read_u16(body, 0)?,
            START_OF_SCAN => {
                let frame = frame.as_ref()?;
                let restart_count = frame
                    .count_mcus(body, &layout)
                    .saturating_sub(1)
                    .checked_div(restart_interval);
                let Some(mut scan) = Scan::parse(file, position, restart_count.unwrap_or(0)) else {
                    break;
                };
                scan.is_delimited |=
                    without_trailer.is_some() && scan.last_interval.end == file.len();
                if layout.first_scan_end == 0 {
                    layout.first_scan_end = scan.last_interval.end;
                }
                completed_coefficients += frame.count_completed_coefficients(body);
                if completed_coefficients >= 64 * layout.channel_count {
                    layout.has_every_scan = true;
                    (layout.end, layout.suspected_padding) = scan.locate_end(file);
                    break;
                }
                position = scan.last_interval.end;
            }
            _ => {}
        }
    }
    frame.map(|_| layout)
}

struct Frame<'a> {
    is_progressive: bool,
    /// Each component's ID, sampling factors and quantisation table ID.
    components: &'a [[u8; 3]],
}

impl<'a> Frame<'a> {
    fn parse(marker: u8, body: &'a [u8], layout: &mut Layout) -> Option<Self> {
        let (&[precision, .., channel_count], components) = body.split_first_chunk::<6>()?;
        layout.size = [read_u16(body, 3)?, read_u16(body, 1)?];
        (layout.bits_per_sample, layout.channel_count) = (precision, channel_count.into());
        (layout.is_lossless, layout.is_arithmetic) = (marker & 3 == 3, marker & 8 != 0);
        Some(Self {
            is_progressive: marker & 3 == 2,
            components: components.as_chunks().0,
        })
    }

    /// Returns the number of minimum coded units in a scan with this header (A.2).
    fn count_mcus(&self, scan_header: &[u8], layout: &Layout) -> usize {
        let is_only_component = |component: &&[u8; 3]| scan_header.starts_with(&[1, component[0]]);
        let only_component = self.components.iter().find(is_only_component);
        let scan_factors = only_component.map_or([1, 1], |component| split_nibbles(component[1]));
        let block_side = if layout.is_lossless { 1 } else { 8 };
        let [column_count, row_count] = [0, 1].map(|axis| {
            let factors = self.components.iter().map(|c| split_nibbles(c[1])[axis]);
            let max_factor = factors.fold(1, usize::max);
            (layout.size[axis] * scan_factors[axis]).div_ceil(block_side * max_factor)
        });
        column_count * row_count
    }

    /// Returns how many coefficients, over all components, get their last bit from this scan.
    fn count_completed_coefficients(&self, scan_header: &[u8]) -> usize {
        let &[component_count, .., first, last, approximation] = scan_header else {
            return 0;
        };
        let count_per_component = match (self.is_progressive, split_nibbles(approximation)) {
            (false, _) => 64,
            (true, [_, 0]) => (first..=last).len(),
            (true, _) => 0,
        };
        usize::from(component_count) * count_per_component
    }
}

/// A scan's entropy-coded data.
struct Scan {
    /// The bytes after the last restart marker.
    last_interval: Range<usize>,
    /// Whether a marker or a trailer shows where the data ends.
    is_delimited: bool,
}

impl Scan {
    /// Returns `None` unless `restart_count` restart markers follow `start`, in sequence.
    fn parse(file: &[u8], mut start: usize, restart_count: usize) -> Option<Self> {
        for expected in RESTARTS.cycle().take(restart_count) {
            let (offset, _) = find_marker(file, start).filter(|&(_, code)| code == expected)?;
            start = offset + 2;
        }
        let next_marker = find_marker(file, start);
        // Any number of 0xFF fill bytes may precede a marker.
        let data = &file[start..next_marker.map_or(file.len(), |(offset, _)| offset)];
        let last_index = data.iter().rposition(|&byte| byte != 0xFF);
        Some(Self {
            last_interval: start..start + last_index.map_or(0, |index| index + 1),
            // Any other marker is far more likely to be a chance pair of bytes in unrelated data.
            is_delimited: next_marker.is_some_and(|(offset, code)| {
                matches!(code, COMMENT | 0xD0..=0xD7) || reaches_end_marker(&file[offset..])
            }),
        })
    }

    /// Returns [`Layout::end`] and [`Layout::suspected_padding`], if this is the last scan.
    fn locate_end(&self, file: &[u8]) -> (usize, Range<usize>) {
        let Range { start, end } = self.last_interval;
        let padding_start = end - measure_periodic_suffix(&file[start..end]);
        if self.is_delimited {
            // A flat area needs its last byte, though an encoder may add a few more.
            (end, padding_start + READ_AHEAD..end.saturating_sub(4))
        } else {
            // The last bytes of the data may happen to equal the padding.
            let data_end = end.min(padding_start + 2);
            (data_end, start..padding_start.saturating_sub(READ_AHEAD))
        }
    }
}

/// Returns whether `data` starts with the end marker, after any segments that may follow a scan:
/// tables, the line count, application data and comments (B.2.1, B.2.4).
fn reaches_end_marker(mut data: &[u8]) -> bool {
    loop {
        let length = match data {
            [0xFF, END_OF_IMAGE, ..] => return true,
            [0xFF, 0xFF, ..] => 1,
            [0xFF, 0xC4 | 0xCC | 0xDB..=0xDD | 0xE0..=0xEF | COMMENT, ..] => {
                2 + read_u16(data, 2).unwrap_or(0)
            }
            _ => return false,
        };
        data = data.get(length..).unwrap_or_default();
    }
}

/// Returns `file` without its SEF trailer, or `None` if it has none.
///
/// In Samsung's panoramas the trailer follows the scan with no end marker. It consists of data
/// blocks, a directory, the directory's length and "SEFT". The directory has a 12-byte header, and
/// for each block a type, a distance back from the directory and a length, all little-endian.
fn strip_samsung_trailer(file: &[u8]) -> Option<&[u8]> {
    let (body, &length) = file.strip_suffix(b"SEFT")?.split_last_chunk()?;
    let directory_start = body
        .len()
        .checked_sub(u32::from_le_bytes(length) as usize)?;
    let entries = body[directory_start..].strip_prefix(b"SEFH")?.get(8..)?;
    let mut trailer_start = directory_start;
    for [block_type, distance, _] in entries.as_chunks::<4>().0.as_chunks::<3>().0 {
        let block_start = directory_start.checked_sub(u32::from_le_bytes(*distance) as usize)?;
        if body[block_start..].starts_with(block_type) {
            trailer_start = trailer_start.min(block_start);
        }
    }
    Some(&file[..trailer_start])
}

/// Returns the length of the suffix of `data` that repeats one pattern.
fn measure_periodic_suffix(data: &[u8]) -> usize {
    let search_start = data.len().saturating_sub(MAX_PADDING_PERIOD + READ_AHEAD);
    let Some(needle) = data.last_chunk::<READ_AHEAD>() else {
        return 0;
    };
    let Some(offset) = memmem::rfind(&data[search_start..data.len() - 1], needle) else {
        return 0;
    };
    let period = data.len() - READ_AHEAD - (search_start + offset);
    let pairs = data.iter().rev().zip(data.iter().rev().skip(period));
    period
        + pairs
            .take_while(|(later, earlier)| later == earlier)
            .count()
}

#[cfg(test)]
mod tests {
    use super::*;
    use jpeg_encoder::{ColorType, Encoder};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..Default::default() })]

        #[test]
        fn layout_ends_at_the_end_marker_and_corruption_never_panics(
            pixels in prop::collection::vec(any::<u8>(), 41 * 23 * 3),
            (is_progressive, restart_interval) in (any::<bool>(), 0..5u16),
            trailer in prop::collection::vec(any::<u8>(), 0..300),
            corruptions in prop::collection::vec((0..800usize, any::<u8>()), 1..40),
            length in any::<prop::sample::Index>(),
        ) {
            let mut file = Vec::new();
            let mut encoder = Encoder::new(&mut file, 89);
            encoder.set_progressive(is_progressive);
            encoder.set_restart_interval(restart_interval);
            encoder.encode(&pixels, 41, 23, ColorType::Rgb).unwrap();
            let end = file.len() - 2;
            file.extend(trailer);
            let layout = parse_layout(&file).unwrap();
            prop_assert_eq!((layout.size, layout.channel_count, layout.end), ([41, 23], 3, end));
            prop_assert!(layout.has_every_scan && layout.suspected_padding.is_empty());
            for (offset, byte) in corruptions {
                file[offset] = byte;
                let prefix = &file[..length.index(file.len())];
                prop_assert!(parse_layout(prefix).is_none_or(|layout| layout.end <= prefix.len()));
            }
        }
    }
}
