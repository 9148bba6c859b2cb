//! A static program for the end-to-end suite. Under emulation it is far quicker than an interpreter, and the same
//! binary describes a tree on the host and in a guest.

mod impostor;
mod network;

use std::collections::HashMap;
use std::fs;
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

const SOCKET: &str = "/dev/shm/probe";
const MIB: usize = 1 << 20;

fn main() -> io::Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let number = |text: &str| text.parse::<usize>().map_err(io::Error::other);
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["random"] => {
            let mut bytes = [0u8; 16];
            rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
            println!("{:032x}", u128::from_ne_bytes(bytes));
        }
        ["fill", path, mib, seed] => {
            let file = fs::File::options().write(true).create(true).truncate(false).open(path)?;
            let seed = number(seed)?;
            (0..number(mib)?).try_for_each(|chunk| {
                file.write_all_at(&noise(MIB, seed << 20 | chunk), (chunk * MIB) as u64)
            })?;
        }
        ["sum", path] => println!("{}", sum(fs::File::open(path)?)?),
        ["hold", mib] => hold(noise(number(mib)? * MIB, 1))?,
        ["ask", request] => {
            let mut holder = UnixStream::connect(SOCKET)?;
            holder.write_all(request.as_bytes())?;
            holder.shutdown(std::net::Shutdown::Write)?;
            io::copy(&mut holder, &mut io::stdout())?;
        }
        ["dial", ref peers @ ..] => peers.iter().for_each(|peer| network::dial(peer)),
        ["resolve", name] => println!("{}", std::net::ToSocketAddrs::to_socket_addrs(&(name, 0))?.count()),
        ["follow", peer] => network::follow(peer)?,
        ["datagram", peer] => network::datagram(peer)?,
        ["serve", ref addresses @ ..] => network::serve(addresses)?,
        ["impersonate", manner] => impostor::answer_as_agent(manner)?,
        ["tree", root] => {
            std::env::set_current_dir(root)?;
            describe(Path::new("."), &mut HashMap::new())?;
        }
        _ => {
            return Err(io::Error::other(
                "usage: random | fill FILE MIB SEED | sum FILE | hold MIB | ask REQUEST | tree DIR \
                 | dial PEER… | resolve NAME | follow PEER | datagram PEER | serve ADDRESS… | impersonate MANNER",
            ));
        }
    }
    Ok(())
}

/// Bytes of which no page is zero or like another.
fn noise(length: usize, seed: usize) -> Vec<u8> {
    let (mut bytes, mut state) = (vec![0; length], seed as u64);
    for word in bytes.as_chunks_mut().0 {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        *word = state.to_le_bytes();
    }
    bytes
}

fn sum(mut input: impl Read) -> io::Result<u64> {
    let mut total = 0u64;
    loop {
        let mut chunk = Vec::with_capacity(64 << 10);
        if (&mut input).take(64 << 10).read_to_end(&mut chunk)? == 0 {
            return Ok(total);
        }
        let (words, rest) = chunk.as_chunks();
        let mut hasher = DefaultHasher::new();
        hasher.write_u64(
            words.iter().fold(total, |sum, word| sum.wrapping_mul(31) ^ u64::from_le_bytes(*word)),
        );
        hasher.write(rest);
        total = hasher.finish();
    }
}

/// Keeps `memory` and a list of notes in this process alone, and answers `ask`.
fn hold(mut memory: Vec<u8>) -> io::Result<()> {
    let (listener, mut notes, mut steps) = (UnixListener::bind(SOCKET)?, Vec::new(), 0);
    println!("ready");
    let mut answer = |mut asker: UnixStream| {
        match io::read_to_string(&mut asker)?.as_str() {
            "zero" => memory.fill(0),
            "free" => memory = Vec::new(),
            "sum" => write!(asker, "{}", sum(&memory[..])?)?,
            "dump" => asker.write_all(&memory)?,
            "notes" => write!(asker, "{}", notes.join(" "))?,
            // A repeat, or one that comes late, changes nothing.
            step if let Some((number, seed)) = parse_step(step) => {
                if number == steps + 1 {
                    take_step(&mut memory, seed)?;
                    steps = number;
                }
                write!(asker, "{steps}")?;
            }
            note => notes.push(note.to_owned()),
        }
        io::Result::Ok(())
    };
    listener.incoming().for_each(|asker| drop(asker.and_then(&mut answer)));
    Ok(())
}

fn parse_step(request: &str) -> Option<(usize, usize)> {
    let (number, seed) = request.strip_prefix("step ")?.split_once(' ')?;
    number.parse().ok().zip(seed.parse().ok())
}

/// Writes one block of memory and one of a file. The seed says what, where, and whether it is flushed.
fn take_step(memory: &mut [u8], seed: usize) -> io::Result<()> {
    const BLOCK: usize = 64 << 10;
    let offset = seed % (memory.len() / BLOCK) * BLOCK;
    memory[offset..][..BLOCK].copy_from_slice(&noise(BLOCK, seed));
    let file = fs::File::options().write(true).open("/steps")?;
    file.write_all_at(&noise(BLOCK, seed + 1), offset as u64)?;
    if seed.is_multiple_of(3) { Ok(()) } else { file.sync_all() }
}

/// One line for each name. `first_names` shows which are hard links to each other.
fn describe(path: &Path, first_names: &mut HashMap<(u64, u64), PathBuf>) -> io::Result<()> {
    let text = |path: &Path| path.as_os_str().as_bytes().escape_ascii().to_string();
    let file = path.symlink_metadata()?;
    print!(
        "{}\tmode={:o} owner={}:{} xattrs={:?}",
        text(path),
        file.mode(),
        file.uid(),
        file.gid(),
        xattrs(path)?
    );
    if file.is_dir() {
        println!();
        let mut children =
            fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        children
            .retain(|child| !["./dev", "./proc", "./sys"].iter().any(|mounted| child == Path::new(mounted)));
        children.sort();
        return children.iter().try_for_each(|child| describe(child, first_names));
    }
    let content = match file.file_type() {
        kind if kind.is_file() => format!("{} bytes, sum {}", file.len(), sum(fs::File::open(path)?)?),
        kind if kind.is_symlink() => text(&path.read_link()?),
        _ => format!("device {:x}", file.rdev()),
    };
    let first_name = first_names.entry((file.dev(), file.ino())).or_insert_with(|| path.into());
    println!(" mtime={}.{} content={content}\t{}", file.mtime(), file.mtime_nsec(), text(first_name));
    Ok(())
}

fn xattrs(path: &Path) -> io::Result<Vec<String>> {
    let (mut names, mut value, mut pairs) = ([0u8; 4096], [0u8; 4096], Vec::new());
    let length = rustix::fs::llistxattr(path, &mut names)?;
    for name in names[..length].split(|byte| *byte == 0).filter(|name| !name.is_empty()) {
        let length = rustix::fs::lgetxattr(path, name, &mut value)?;
        pairs.push(format!("{}={}", name.escape_ascii(), value[..length].escape_ascii()));
    }
    pairs.sort();
    Ok(pairs)
}
