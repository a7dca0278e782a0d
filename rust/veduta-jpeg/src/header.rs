//! The segments before a JPEG's first scan (T.81, annex B).

use crate::entropy::{AcSkipTable, HuffmanTable};
use crate::markers::{
    ADOBE, BASELINE_FRAME, COMMENT, HUFFMAN_TABLES, PROGRESSIVE_FRAME, QUANTISATION_TABLES,
    RESTART_INTERVAL, START_OF_SCAN, read_u16, split_nibbles,
};

/// The most that later scans may add to a DC value, in eighths of a level. Half of it is the
/// error of ignoring them, which is then under two levels.
const MAX_DC_REFINEMENT: i32 = 24;

pub struct Component {
    /// The horizontal and vertical block counts in a minimum coded unit (MCU).
    pub sampling_factors: [usize; 2],
    /// A block's mean is ⌊(DC · dc_scale + dc_bias) / 8⌋.
    pub dc_scale: i32,
    pub dc_bias: i32,
    pub dc_table: HuffmanTable,
    /// `None` in a progressive file, whose first scan has no AC coefficients.
    pub ac_table: Option<AcSkipTable>,
}

pub struct Header {
    /// The width and height in pixels.
    pub size: [usize; 2],
    /// The horizontal and vertical MCU counts.
    pub mcu_counts: [usize; 2],
    /// The number of MCUs between restart markers, or 0 if there are none.
    pub restart_interval: usize,
    pub components: Vec<Component>,
}

#[derive(Default)]
struct Tables<'a> {
    /// Adobe's transform 0: three components are red, green and blue.
    is_rgb: bool,
    dc_quantisers: [Option<i32>; 4],
    /// Indexed by class (DC, AC), then by table ID.
    huffman: [[Option<&'a [u8]>; 4]; 2],
}

impl Header {
    /// Returns the header and the bytes after it, or `None` if `file` is invalid or unsupported.
    pub fn parse(file: &[u8]) -> Option<(Self, &[u8])> {
        let mut remaining = file.strip_prefix(b"\xFF\xD8")?;
        let (mut tables, mut frame, mut restart_interval) = (Tables::default(), None, 0);
        loop {
            let (marker, body) = take_segment(&mut remaining)?;
            match marker {
                BASELINE_FRAME..=PROGRESSIVE_FRAME if frame.is_none() => {
                    frame = Some((marker, body));
                }
                HUFFMAN_TABLES => tables.add_huffman_tables(body)?,
                QUANTISATION_TABLES => tables.add_quantisation_tables(body)?,
                RESTART_INTERVAL => restart_interval = read_u16(body, 0)?,
                ADOBE if body.starts_with(b"Adobe") => tables.is_rgb = body.get(11) == Some(&0),
                0xE0..=0xEF | COMMENT => {}
                START_OF_SCAN => {
                    return Some((
                        Self::new(frame?, body, &tables, restart_interval)?,
                        remaining,
                    ));
                }
                _ => return None,
            }
        }
    }

    fn new(
        (frame_marker, frame): (u8, &[u8]),
        scan: &[u8],
        tables: &Tables,
        restart_interval: usize,
    ) -> Option<Self> {
        let size = [read_u16(frame, 3)?, read_u16(frame, 1)?];
        let (&[8, .., count @ (1 | 3)], specifications) = frame.split_first_chunk::<6>()? else {
            return None;
        };
        let (selectors, &[0, last_coefficient, shift @ 0..=4]) =
            scan.strip_prefix(&[count])?.split_last_chunk()?
        else {
            return None;
        };
        let is_progressive = frame_marker == PROGRESSIVE_FRAME;
        let is_supported_scan = if is_progressive {
            last_coefficient == 0
        } else {
            (last_coefficient, shift) == (63, 0)
        };
        let expected_lengths = [3, 2].map(|length| length * usize::from(count));
        if !is_supported_scan
            || size.contains(&0)
            || [specifications.len(), selectors.len()] != expected_lengths
        {
            return None;
        }
        let mut components = Vec::new();
        for (specification, selector) in specifications.chunks(3).zip(selectors.chunks(2)) {
            let sampling_factors = if count == 1 {
                [1, 1]
            } else {
                split_nibbles(specification[1])
            };
            let valid_factors = if components.is_empty() { 1..=4 } else { 1..=1 };
            let quantiser = (*tables.dc_quantisers.get(usize::from(specification[2]))?)?;
            let dc_scale = quantiser << shift;
            if specification[0] != selector[0]
                || (count == 3 && (tables.is_rgb || specification[0] == b'R'))
                || !sampling_factors.iter().all(|f| valid_factors.contains(f))
                || dc_scale - quantiser > MAX_DC_REFINEMENT
            {
                return None;
            }
            let build_table = |class: usize| {
                let table_id = split_nibbles(selector[1])[class];
                HuffmanTable::new((*tables.huffman[class].get(table_id)?)?)
            };
            components.push(Component {
                sampling_factors,
                dc_scale,
                dc_bias: 128 * 8 + 4 + (dc_scale - quantiser) / 2,
                dc_table: build_table(0)?,
                ac_table: if is_progressive {
                    None
                } else {
                    Some(AcSkipTable::new(build_table(1)?))
                },
            });
        }
        let luma_factors = components[0].sampling_factors;
        Some(Self {
            size,
            mcu_counts: [0, 1].map(|axis| size[axis].div_ceil(8 * luma_factors[axis])),
            restart_interval,
            components,
        })
    }
}

impl<'a> Tables<'a> {
    fn add_huffman_tables(&mut self, mut body: &'a [u8]) -> Option<()> {
        while let Some(&descriptor) = body.split_off_first() {
            let symbol_count: usize = body.get(..16)?.iter().copied().map(usize::from).sum();
            let [class, table_id] = split_nibbles(descriptor);
            let table = body.split_off(..16 + symbol_count)?;
            *self.huffman.get_mut(class)?.get_mut(table_id)? = Some(table);
        }
        Some(())
    }

    fn add_quantisation_tables(&mut self, mut body: &[u8]) -> Option<()> {
        while let Some(&descriptor) = body.split_off_first() {
            let [precision, table_id] = split_nibbles(descriptor);
            let dc_quantiser = match precision {
                0 => usize::from(body.split_off(..64)?[0]),
                _ => read_u16(body.split_off(..128)?, 0)?,
            };
            *self.dc_quantisers.get_mut(table_id)? = Some(dc_quantiser as i32);
        }
        Some(())
    }
}

/// Removes the first segment from `remaining`, and returns its marker and body.
fn take_segment<'a>(remaining: &mut &'a [u8]) -> Option<(u8, &'a [u8])> {
    let &[0xFF, marker] = remaining.split_off(..2)? else {
        return None;
    };
    let length = read_u16(remaining, 0)?;
    Some((marker, remaining.split_off(..length)?.get(2..)?))
}
