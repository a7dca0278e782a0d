//! Thinning to lines one pixel wide (Guo and Hall 1989), as MATLAB's `bwmorph(…, 'thin', Inf)`.
//!
//! Bit k of a neighbourhood is the neighbour k × 45° anticlockwise from east. Outside is empty.

use std::sync::LazyLock;

/// Whether a pixel is deleted, by the parity of the pass and by its neighbourhood.
static DELETION_TABLES: LazyLock<[[bool; 256]; 2]> = LazyLock::new(|| {
    [0, 4].map(|side| std::array::from_fn(|neighbourhood| is_deleted(neighbourhood, side)))
});

fn is_deleted(neighbourhood: usize, side: usize) -> bool {
    let x = |k: usize| neighbourhood >> (k % 8) & 1 == 1;
    let count_pairs =
        |predicate: &dyn Fn(usize) -> bool| (0..8).step_by(2).filter(|&k| predicate(k)).count();
    let crossings = count_pairs(&|k| !x(k) && (x(k + 1) || x(k + 2)));
    let pairs = count_pairs(&|k| x(k) || x(k + 1)).min(count_pairs(&|k| x(k + 1) || x(k + 2)));
    let is_protected = (x(side + 1) || x(side + 2) || !x(side + 7)) && x(side);
    crossings == 1 && (2..=3).contains(&pairs) && !is_protected
}

/// Thins the non-zero pixels of a plane, in place, until nothing changes.
pub fn thin_lines(plane: &mut [u8], width: usize) {
    let stride = width + 2;
    let mut padded = vec![0u8; stride * (plane.len() / width + 2)];
    let mut pending = Vec::new();
    for (y, row) in plane.chunks_exact(width).enumerate() {
        for x in (0..width).filter(|&x| row[x] != 0) {
            padded[(y + 1) * stride + x + 1] = 1;
            pending.push((y + 1) * stride + x + 1);
        }
    }
    let up = -(stride as isize);
    let offsets = [1, up + 1, up, up - 1, -1, -up - 1, -up, -up + 1];
    // Only pixels whose neighbourhood changed in the last two passes can be deleted, so the work is
    // proportional to the deleted area. `passes_left` counts how long each pixel stays in
    // `pending`.
    let mut passes_left: Vec<u8> = padded.iter().map(|&set| 2 * set).collect();
    let mut to_delete = Vec::new();
    for deletion_table in DELETION_TABLES.iter().cycle() {
        if pending.is_empty() {
            break;
        }
        pending.retain(|&position| {
            let read_bit =
                |k: usize| usize::from(padded[position.wrapping_add_signed(offsets[k])]) << k;
            passes_left[position] -= 1;
            if deletion_table[(0..8).map(read_bit).sum::<usize>()] {
                to_delete.push(position);
                passes_left[position] = 0;
            }
            passes_left[position] > 0
        });
        for &position in &to_delete {
            padded[position] = 0;
            plane[(position / stride - 1) * width + position % stride - 1] = 0;
        }
        for position in to_delete.drain(..) {
            for neighbour in offsets.map(|offset| position.wrapping_add_signed(offset)) {
                if padded[neighbour] != 0 && std::mem::replace(&mut passes_left[neighbour], 2) == 0
                {
                    pending.push(neighbour);
                }
            }
        }
    }
}
