//! The guest's end of the network tests.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::process::Command;

/// Prints the peer's first line, or `refused`, or `unknown` if its name does not resolve.
pub(crate) fn dial(peer: &str) {
    match TcpStream::connect(peer).map(|stream| BufReader::new(stream).lines().next()) {
        Ok(Some(Ok(greeting))) => println!("{greeting}"),
        Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => println!("refused"),
        Err(error) if error.to_string().contains("not known") => println!("unknown"),
        other => println!("{other:?}"),
    }
}

/// Prints what the peer sends, and how that ended. It never sends anything itself.
pub(crate) fn follow(peer: &str) -> io::Result<()> {
    let ending = io::copy(&mut TcpStream::connect(peer)?, &mut io::stdout());
    println!("{}", ending.map_or_else(|error| error.kind().to_string(), |_| "closed".into()));
    Ok(())
}

/// Sends a datagram, always from the same port, and prints the first reply.
pub(crate) fn datagram(peer: &str) -> io::Result<()> {
    let (socket, mut reply) = (UdpSocket::bind("0.0.0.0:5000")?, [0; 100]);
    socket.connect(peer)?;
    socket.send(b"hello")?;
    let length = socket.recv(&mut reply)?;
    io::stdout().write_all(&reply[..length])
}

/// A web server. `/events` streams, `/socket` is a WebSocket, and any other path gives the request back.
pub(crate) fn serve(addresses: &[&str]) -> io::Result<()> {
    let listeners = addresses.iter().map(TcpListener::bind).collect::<io::Result<Vec<_>>>()?;
    println!("ready");
    std::thread::scope(|scope| {
        for listener in &listeners {
            scope.spawn(|| listener.incoming().flatten().for_each(|client| drop(answer(&client))));
        }
    });
    Ok(())
}

fn answer(mut client: &TcpStream) -> io::Result<()> {
    let mut reader = BufReader::new(client);
    let head: Vec<_> =
        (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
    match head.first().and_then(|line| line.split(' ').nth(1)) {
        Some("/events") => {
            client.write_all(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\ndata: first\n\n")?;
            write!(client, "data: {}\n\n", std::fs::read_to_string("/tmp/fifo")?.trim())
        }
        Some("/socket") => {
            let digest = "printf %s \"$0\"258EAFA5-E914-47DA-95CA-C5AB0DC85B11 | sha1sum | cut -c-40 | xxd -r -p | base64";
            let accept = Command::new("sh")
                .args(["-c", digest, header("sec-websocket-key").unwrap_or_default()])
                .output()?;
            let accept = String::from_utf8_lossy(accept.stdout.trim_ascii());
            client.write_all(
                b"HTTP/1.1 101 Switching Protocols\r\nconnection: Upgrade\r\nupgrade: websocket\r\n",
            )?;
            write!(client, "sec-websocket-accept: {accept}\r\n\r\n")?;
            echo_frames(reader, client)
        }
        _ => {
            let mut body = String::new();
            reader
                .take(header("content-length").and_then(|length| length.parse().ok()).unwrap_or(0))
                .read_to_string(&mut body)?;
            write!(client, "HTTP/1.1 200 OK\r\nset-cookie: a=1\r\n\r\n{}\n\n{body}", head.join("\n"))
        }
    }
}

/// Short ones only, up to the one that closes.
fn echo_frames(mut reader: impl Read, mut client: &TcpStream) -> io::Result<()> {
    loop {
        let mut header = [0; 6];
        reader.read_exact(&mut header)?;
        let [kind, length, mask @ ..] = header;
        let mut payload = vec![0; usize::from(length & 0x7F)];
        reader.read_exact(&mut payload)?;
        payload.iter_mut().zip(mask.iter().cycle()).for_each(|(byte, mask)| *byte ^= mask);
        client.write_all(&[&[kind, length & 0x7F], &payload[..]].concat())?;
        if kind == 0x88 {
            return Ok(());
        }
    }
}
