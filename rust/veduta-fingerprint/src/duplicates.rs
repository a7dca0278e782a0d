//! Near-duplicate search: photos that are the same image, resized or recompressed.
//!
//! Let d be a fingerprint's Laplacian, which ignores the smooth lighting and the horizon that
//! unrelated photos share. Two photos are near duplicates if |d₁ − d₂| ≤ τ·min(|d₁|, |d₂|), and
//! neither is flat. Their centres must match too, or scans on the same mount would match by their
//! borders.
//!
//! Locality-sensitive hashing avoids comparing all pairs. In each of several tables, photos are
//! sorted by the signs of 64 random projections of d, and each is compared with the next few.
//! Duplicates share a long prefix in at least one table. All sums are integers that `f32` holds
//! exactly, so the result depends on neither the instruction set nor the thread count.

use std::array::from_fn;
use std::ops::Range;

use rand::RngExt;
use rand_pcg::Pcg64;
use rayon::prelude::*;
use veduta_kernels::matmul::{Matrix, PackedMatrix};
use veduta_kernels::{Monitor, Result};

use crate::fingerprint::{FINGERPRINT_SIDE, Fingerprint};

const LAPLACIAN_SIDE: usize = FINGERPRINT_SIDE - 2;
const LAPLACIAN_LENGTH: usize = LAPLACIAN_SIDE * LAPLACIAN_SIDE;
/// The rows, and the columns, of a Laplacian's centre.
const CENTRE: Range<usize> = 4..10;
/// τ for the whole Laplacian.
const TOLERANCE: f64 = 0.3;
/// τ for its centre.
const CENTRE_TOLERANCE: f64 = 0.4;
/// Below this root mean square of d, in grey levels, it is mostly rounding and compression noise.
const MIN_RMS: f64 = 4.0;
const TABLE_COUNT: usize = 32;
const HASH_BITS: usize = u64::BITS as usize;
const NEIGHBOUR_COUNT: usize = 4;
const MAX_HAMMING_DISTANCE: u32 = 14;
/// Photos per matrix product. Their Laplacians stay in the second-level cache.
const CHUNK_SIZE: usize = 96;
// The generator is NumPy's `default_rng(0)`. Other projections could change a borderline group, and
// with it the folds and weights of a seeded fit.
const PROJECTION_SEED: u128 = 0xdb2c_d7e7_b0f4_78be_abf4_641a_2c71_ba49;
const PROJECTION_STREAM: u128 = 0x20c6_ed6d_9d7b_8d41_2c40_99de_223c_39d4;

type Laplacian = [i16; LAPLACIAN_LENGTH];

/// Returns, for each of `fingerprints`, the index of the first one in its near-duplicate group.
///
/// Groups are the connected components of the near-duplicate relation. A flat photo is alone.
pub fn find_near_duplicates(fingerprints: &[Fingerprint], monitor: &Monitor) -> Result<Vec<usize>> {
    let laplacians: Vec<_> = fingerprints.par_iter().map(compute_laplacian).collect();
    let hashes = compute_hashes(&laplacians, monitor)?;
    let textured_photos: Vec<_> = (0..laplacians.len())
        .filter(|&photo| !is_flat(&laplacians[photo]))
        .collect();
    let create_sets = || DisjointSets::new(laplacians.len());
    let mut groups = (0..TABLE_COUNT)
        .into_par_iter()
        .try_fold(create_sets, |mut sets, table_index| -> Result<_> {
            monitor.check_cancelled()?;
            let entries = textured_photos.iter();
            let table = entries.map(|&photo| (hashes[photo][table_index], photo));
            merge_neighbours(table.collect(), &laplacians, &mut sets);
            Ok(sets)
        })
        .try_reduce(create_sets, |mut sets, other_sets| {
            for (photo, parent) in other_sets.parents.into_iter().enumerate() {
                sets.merge_sets(photo, parent);
            }
            Ok(sets)
        })?;
    Ok((0..laplacians.len())
        .map(|photo| groups.find_root(photo))
        .collect())
}

/// Sorts a `table` of (hash, photo), and merges the `sets` of neighbours that are near duplicates.
fn merge_neighbours(
    mut table: Vec<(u64, usize)>,
    laplacians: &[Laplacian],
    sets: &mut DisjointSets,
) {
    table.sort_unstable();
    for (rank, &(hash, photo)) in table.iter().enumerate() {
        for &(neighbour_hash, neighbour) in table[rank + 1..].iter().take(NEIGHBOUR_COUNT) {
            if (hash ^ neighbour_hash).count_ones() <= MAX_HAMMING_DISTANCE
                && sets.find_root(photo) != sets.find_root(neighbour)
                && is_near_duplicate(&laplacians[photo], &laplacians[neighbour])
            {
                sets.merge_sets(photo, neighbour);
            }
        }
    }
}

fn compute_laplacian(fingerprint: &Fingerprint) -> Laplacian {
    from_fn(|index| {
        let cell = (index / LAPLACIAN_SIDE + 1) * FINGERPRINT_SIDE + index % LAPLACIAN_SIDE + 1;
        let sum_pair = |offset: usize| {
            i16::from(fingerprint[cell - offset]) + i16::from(fingerprint[cell + offset])
        };
        4 * i16::from(fingerprint[cell]) - sum_pair(1) - sum_pair(FINGERPRINT_SIDE)
    })
}

fn compute_energy(values: impl Iterator<Item = i16>) -> f64 {
    f64::from(values.map(|value| i32::from(value).pow(2)).sum::<i32>())
}

fn is_flat(laplacian: &Laplacian) -> bool {
    compute_energy(laplacian.iter().copied()) < MIN_RMS * MIN_RMS * LAPLACIAN_LENGTH as f64
}

fn is_near_duplicate(first: &Laplacian, second: &Laplacian) -> bool {
    let crop_centre = |laplacian: &Laplacian| -> Vec<i16> {
        let rows = &laplacian.as_chunks::<LAPLACIAN_SIDE>().0[CENTRE];
        rows.iter().flat_map(|row| &row[CENTRE]).copied().collect()
    };
    is_within_tolerance(first, second, TOLERANCE, 0.0)
        && is_within_tolerance(
            &crop_centre(first),
            &crop_centre(second),
            CENTRE_TOLERANCE,
            MIN_RMS / 2.0,
        )
}

/// Returns whether |first − second|² ≤ tolerance²·min(|first|², |second|²) + noise_rms²·length.
fn is_within_tolerance(first: &[i16], second: &[i16], tolerance: f64, noise_rms: f64) -> bool {
    let min_energy = f64::min(
        compute_energy(first.iter().copied()),
        compute_energy(second.iter().copied()),
    );
    let limit = tolerance * tolerance * min_energy + noise_rms * noise_rms * first.len() as f64;
    compute_energy(first.iter().zip(second).map(|(a, b)| a - b)) <= limit
}

/// Returns each table's projection matrix of ±1, (`LAPLACIAN_LENGTH`, `HASH_BITS`).
fn generate_projections() -> [PackedMatrix; TABLE_COUNT] {
    let mut rng = Pcg64::new(PROJECTION_SEED, PROJECTION_STREAM);
    let mut signs = vec![0.0; LAPLACIAN_LENGTH * TABLE_COUNT * HASH_BITS];
    for pair in signs.as_chunks_mut().0 {
        let bits: u64 = rng.random();
        *pair = [31, 63].map(|shift| f32::from(2 * (bits >> shift & 1) as i8 - 1));
    }
    let matrix = Matrix::from_rows(&signs, TABLE_COUNT * HASH_BITS);
    from_fn(|table| {
        let columns = table * HASH_BITS..(table + 1) * HASH_BITS;
        PackedMatrix::new(matrix.slice(0..LAPLACIAN_LENGTH, columns))
    })
}

fn compute_hashes(laplacians: &[Laplacian], monitor: &Monitor) -> Result<Vec<[u64; TABLE_COUNT]>> {
    let projections = generate_projections();
    let mut hashes = vec![[0; TABLE_COUNT]; laplacians.len()];
    let chunks = laplacians.par_chunks(CHUNK_SIZE);
    chunks
        .zip(hashes.par_chunks_mut(CHUNK_SIZE))
        .try_for_each(|(chunk, chunk_hashes)| {
            let values: Vec<_> = chunk.as_flattened().iter().map(|&v| f32::from(v)).collect();
            let matrix = Matrix::from_rows(&values, LAPLACIAN_LENGTH);
            let mut products = vec![[0.0; HASH_BITS]; chunk.len()];
            for (table, projection) in projections.iter().enumerate() {
                projection.multiply(matrix, products.as_flattened_mut());
                for (photo_hashes, row) in chunk_hashes.iter_mut().zip(&products) {
                    photo_hashes[table] = pack_signs(row);
                }
            }
            monitor.check_cancelled()
        })?;
    Ok(hashes)
}

/// Packs `value > 0` into little-endian bytes, most significant bit first in each byte.
fn pack_signs(values: &[f32; HASH_BITS]) -> u64 {
    let flags = values.map(|value| u8::from(value > 0.0));
    let (octets, _) = flags.as_chunks();
    // The product moves the low bit of byte i to bit 63 − i, without carries.
    u64::from_le_bytes(from_fn(|index| {
        (u64::from_le_bytes(octets[index]).wrapping_mul(0x8040_2010_0804_0201) >> 56) as u8
    }))
}

/// A union-find forest in which each set's root is its smallest item.
struct DisjointSets {
    parents: Vec<usize>,
}

impl DisjointSets {
    fn new(item_count: usize) -> Self {
        Self {
            parents: (0..item_count).collect(),
        }
    }

    fn find_root(&mut self, mut item: usize) -> usize {
        while self.parents[item] != item {
            self.parents[item] = self.parents[self.parents[item]];
            item = self.parents[item];
        }
        item
    }

    fn merge_sets(&mut self, first: usize, second: usize) {
        let (first_root, second_root) = (self.find_root(first), self.find_root(second));
        self.parents[first_root.max(second_root)] = first_root.min(second_root);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rand::SeedableRng;
    use rayon::ThreadPoolBuilder;
    use veduta_kernels::{Error, isa};

    /// Returns 10 flat fingerprints, 140 random ones, and 250 noisy copies of earlier ones.
    fn generate_fingerprints() -> Vec<Fingerprint> {
        let mut rng = Pcg64::seed_from_u64(0);
        let mut fingerprints = vec![[100; _]; 10];
        fingerprints.extend((0..140).map(|_| from_fn(|_| rng.random_range(20..230))));
        for _ in 0..250 {
            let original: Fingerprint = fingerprints[rng.random_range(10..fingerprints.len())];
            let noise = rng.random_range(0..40);
            let add_noise = |luma: u8| luma.saturating_add_signed(rng.random_range(-noise..=noise));
            fingerprints.push(original.map(add_noise));
        }
        fingerprints
    }

    fn find_groups_by_brute_force(fingerprints: &[Fingerprint]) -> Vec<usize> {
        let laplacians: Vec<_> = fingerprints.iter().map(compute_laplacian).collect();
        let mut groups: Vec<_> = (0..laplacians.len()).collect();
        for (i, first) in laplacians.iter().enumerate() {
            for (j, second) in laplacians[..i].iter().enumerate() {
                if !is_flat(first) && !is_flat(second) && is_near_duplicate(first, second) {
                    let (low, high) = (groups[i].min(groups[j]), groups[i].max(groups[j]));
                    let members = groups.iter_mut().filter(|group| **group == high);
                    members.for_each(|group| *group = low);
                }
            }
        }
        groups
    }

    #[test]
    fn groups_match_brute_force_for_every_thread_count_and_instruction_set() {
        let fingerprints = generate_fingerprints();
        let expected = find_groups_by_brute_force(&fingerprints);
        let duplicate_count = (0..expected.len()).filter(|&i| expected[i] != i).count();
        assert!((100..250).contains(&duplicate_count));
        for level in isa::detect_levels() {
            for thread_count in [1, 3] {
                let pool = ThreadPoolBuilder::new().num_threads(thread_count).build();
                let search = || find_near_duplicates(&fingerprints, &Monitor::default());
                let actual = pool.unwrap().install(|| isa::with_level(level, search));
                assert_eq!(actual.unwrap(), expected);
            }
        }
    }

    #[test]
    fn empty_input_has_no_groups() {
        let groups = find_near_duplicates(&[], &Monitor::default());
        assert!(groups.unwrap().is_empty());
    }

    #[test]
    fn cancelled_search_returns_an_error() {
        let monitor = Monitor::default();
        monitor.cancel();
        let result = find_near_duplicates(&generate_fingerprints(), &monitor);
        assert!(matches!(result, Err(Error::Cancelled)));
    }
}
