//! Files of records, each after its length and checksums, so that a crash's half-written one shows.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::NamedTempFile;

/// The length, its checksum, and the body's. Without the second, a damaged length would pass for
/// a record that was cut short, and take all later ones with it.
const HEADER_LEN: u64 = 12;

pub fn write(mut file: &File, record: &impl Serialize) -> io::Result<()> {
    let body = postcard::to_stdvec(record).map_err(io::Error::other)?;
    let len = u32::try_from(body.len()).map_err(io::Error::other)?;
    let header = [len, crc32fast::hash(&len.to_le_bytes()), crc32fast::hash(&body)];
    file.write_all(&[header.map(u32::to_le_bytes).as_flattened(), &body].concat())
}

/// Gives a file that has been synced its name, at once and for good.
pub fn publish(file: NamedTempFile, directory: &Path, name: &str) -> io::Result<File> {
    let file = file.persist(directory.join(name))?;
    File::open(directory)?.sync_all()?;
    Ok(file)
}

pub struct Reader<'a> {
    file: BufReader<&'a File>,
    path: &'a Path,
    len: u64,
    /// The end of the last whole record.
    pub offset: u64,
}

impl<'a> Reader<'a> {
    pub fn new(file: &'a File, path: &'a Path) -> io::Result<Self> {
        Ok(Self { len: file.metadata()?.len(), file: BufReader::new(file), path, offset: 0 })
    }

    /// The next record, or `None` if no whole one is left.
    pub fn read<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let Some(left) = (self.len - self.offset).checked_sub(HEADER_LEN) else { return Ok(None) };
        let mut header = [[0; 4]; 3];
        self.file.read_exact(header.as_flattened_mut())?;
        let [len, len_checksum, body_checksum] = header.map(u32::from_le_bytes);
        if crc32fast::hash(&header[0]) != len_checksum {
            return Err(self.damaged());
        }
        if u64::from(len) > left {
            return Ok(None);
        }
        let mut body = vec![0; len as usize];
        self.file.read_exact(&mut body)?;
        if crc32fast::hash(&body) != body_checksum {
            return Err(self.damaged());
        }
        let record = postcard::from_bytes(&body).map_err(|_| self.damaged())?;
        self.offset += HEADER_LEN + u64::from(len);
        Ok(Some(record))
    }

    pub fn damaged(&self) -> io::Error {
        let message = format!("{} is damaged at byte {}", self.path.display(), self.offset);
        io::Error::new(io::ErrorKind::InvalidData, message)
    }
}
